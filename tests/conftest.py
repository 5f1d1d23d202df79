import os
import tempfile
from pathlib import Path

import offline
import pytest
from hypothesis import HealthCheck, settings

from .helpers import SCHEMAS

offline.enter()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def fast():
    """A folder in memory, for tests that make thousands of files and need no real disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture(params=SCHEMAS)
def encoding(request):
    return request.param
