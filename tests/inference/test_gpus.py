"""Diagnosis of unusable GPUs, with a shell script as a mock of nvidia-smi."""

import os

import pytest
import torch

from dotseg.inference.gpus import get_gpu_error_message


@pytest.fixture
def mock_gpu(tmp_path, monkeypatch):
    def install_script(identity, capability):
        script = tmp_path / "nvidia-smi"
        script.write_text(f'#!/bin/sh\ncase "$1" in *name*) echo "{identity}";; *) echo {capability};; esac\n')
        script.chmod(0o755)
        get_gpu_error_message.cache_clear()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    yield install_script
    get_gpu_error_message.cache_clear()


@pytest.mark.parametrize(
    ("identity", "capability", "expected_fix"),
    [
        ("NVIDIA A100, 535.104.05", "8.0", "make setup TORCH=cu126"),
        ("Tesla V100, 580.65.06", "7.0", "make setup TORCH=cu126"),
        ("NVIDIA B200, 570.86.10", "10.0", "update the driver to 580 or later, and run `make setup TORCH=cu130`"),
        ("NVIDIA H100, 580.65.06", "9.0", "check that this job was given the GPU"),
    ],
)
def test_error_message_names_the_fix(mock_gpu, identity, capability, expected_fix):
    mock_gpu(identity, capability)
    assert expected_fix in get_gpu_error_message()


def test_unusable_gpu_stops_training_before_the_run_is_created(cli, mock_gpu, scans, tmp_path):
    mock_gpu("NVIDIA A100, 535.104.05", "8.0")
    error = cli("volume", "train", scans / "images", scans / "grids", "--out", tmp_path / "run", status=1).err
    assert "make setup TORCH=cu126" in error
    assert not (tmp_path / "run").exists()


CU126_TARGETS = ["sm_50", "sm_70", "sm_80", "sm_86", "sm_90"]


@pytest.mark.parametrize(
    ("cuda_version", "targets", "capability", "expected_phrases"),
    [
        ("13.0", ["sm_75", "sm_90a", "compute_120"], (7, 0), ["+cu130 cannot use", "TORCH=cu126"]),
        ("12.6", CU126_TARGETS, (10, 0), ["+cu126 cannot use", "TORCH=cu130"]),
        ("12.6", CU126_TARGETS, (12, 0), ["+cu126 cannot use", "TORCH=cu130"]),
        ("12.6", ["sm_90a", "compute_90a"], (12, 0), ["+cu126 cannot use"]),
        ("12.6", CU126_TARGETS, (8, 9), None),
        ("12.6", [*CU126_TARGETS, "compute_90"], (12, 0), None),
        (None, ["gfx90a"], (9, 0), None),
    ],
)
def test_listed_gpu_is_usable_only_with_kernels(
    mock_gpu, monkeypatch, cuda_version, targets, capability, expected_phrases
):
    mock_gpu("NVIDIA GPU, 580.65.06", "{}.{}".format(*capability))
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    message = get_gpu_error_message()
    if expected_phrases is None:
        assert message is None
    else:
        assert all(phrase in message for phrase in expected_phrases), message


def test_hidden_gpu_is_not_an_error(mock_gpu, monkeypatch):
    mock_gpu("NVIDIA A100, 535.104.05", "8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert get_gpu_error_message() is None
