"""Shared fixtures, and the settings that make the tests deterministic."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

torch.set_num_threads(1)


@pytest.fixture
def reference_data_directory():
    """Return the directory of Raissi's reference solutions, or skip the test."""
    directory = os.environ.get("LOSSJUMP_REFERENCE_DATA")
    if not directory:
        pytest.skip("LOSSJUMP_REFERENCE_DATA is not set")
    return Path(directory) / "raissi"


@pytest.fixture
def in_process_readers(monkeypatch):
    """Run file readers in the test process, so that their libraries are imported only once."""
    from lossjump.io.datafiles.subprocess_reader import FileFormat

    monkeypatch.setattr(FileFormat, "read", FileFormat.read_in_process)
