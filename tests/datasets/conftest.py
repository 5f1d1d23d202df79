import pytest

from mmreplay.bulk import blocks as ordered
from mmreplay.datasets.reading import blocks
from mmreplay.store.store import Store


@pytest.fixture
def tmp_path(fast):
    """These tests make many small stores. On a disk, most of their time would go to syncing and deleting those."""
    open_before = set(Store._all)
    yield fast
    for store in set(Store._all) - open_before:  # or a commit could add a file while the folder is being deleted
        store.close()


@pytest.fixture(params=[1, 8 << 20])
def any_block_size(request, monkeypatch):
    """No result may depend on where blocks are cut."""
    monkeypatch.setattr(ordered, "BLOCK_BYTES", request.param)
    if request.param == 1:
        monkeypatch.setattr(blocks, "_FIRST_BLOCK_ROWS", 6)
