import pytest


@pytest.fixture
def tmp_path(fast):
    """The adapters' tests make many stores, and none of them depends on a disk's syncs."""
    return fast
