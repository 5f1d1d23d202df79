import pytest

from .archives import unpack


@pytest.fixture
def folder(name, tmp_path):
    """What the archive `name` holds."""
    return unpack(name, tmp_path / name)
