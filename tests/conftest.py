import gc
import os
import tempfile
from pathlib import Path

import offline
import pytest
from hypothesis import HealthCheck, settings

from mmreplay import Field
from mmreplay.schema.field import CODECS
from mmreplay.store.encodings import codecs
from mmreplay.store.store import Store

from .helpers import SCHEMAS, pooled

offline.enter()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """A buffer that a test has left open closes when it is collected, which raises if its folder is half deleted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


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


@pytest.fixture
def with_toys(monkeypatch):
    """Registers the toy encodings, and adds schemas that use them to `SCHEMAS`."""
    from .store.encodings import toys

    before = list(CODECS)
    monkeypatch.setattr(codecs, "_ENCODINGS", dict(codecs._ENCODINGS))
    codecs.register("gzip", toys.Gzip)
    codecs.register("big-endian", toys.BigEndian)
    note = {"info/note": Field(dtype=str, codec="gzip")}
    monkeypatch.setitem(SCHEMAS, "toys", {"obs": Field(codec="big-endian"), "next_obs": Field(codec="gzip"), **note})
    monkeypatch.setitem(SCHEMAS, "pooled-big-endian", pooled(codec="big-endian"))
    monkeypatch.setitem(SCHEMAS, "pooled-gzip", pooled(codec="gzip"))
    open_before = set(Store._all)
    yield
    for store in set(Store._all) - open_before:  # while the toys are still known
        store.close()
    CODECS[:] = before
