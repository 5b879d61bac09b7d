import logging

import pytest


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Capture dotseg's messages even after a command has stopped its logger from propagating."""
    monkeypatch.setattr(logging.getLogger("dotseg"), "propagate", True)
    return caplog
