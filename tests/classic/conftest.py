import tempfile

import pytest

from mmreplay.classic import _temporary


@pytest.fixture
def in_memory(tmp_path, fast, monkeypatch):
    """Puts this process's temporary stores in RAM, where a sync takes no time. `tmp_path` must be chosen first."""
    monkeypatch.setattr(tempfile, "tempdir", str(fast))
    monkeypatch.setattr(_temporary, "_is_in_memory", lambda _: False)
    yield
    for folder, hold in _temporary._holds.items():
        if folder.parent == fast:
            for buffer in list(hold.buffers):
                buffer.close()
