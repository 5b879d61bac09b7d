from pathlib import Path

import pytest

from . import stubs


@pytest.fixture
def stub_project(tmp_path, monkeypatch):
    """Work in an empty directory, in which `model` and `other_model` are stubs. Returns the relative path `out`."""
    monkeypatch.chdir(tmp_path)
    with stubs.use_stub_models():
        yield Path("out")
