import pytest

from mmreplay.bulk import blocks as ordered
from mmreplay.datasets.reading import blocks


@pytest.fixture(params=[1, 8 << 20])
def any_block_size(request, monkeypatch):
    """No result may depend on where blocks are cut."""
    monkeypatch.setattr(ordered, "BLOCK_BYTES", request.param)
    if request.param == 1:
        monkeypatch.setattr(blocks, "_FIRST_BLOCK_ROWS", 6)
