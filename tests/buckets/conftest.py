import itertools
import os
import tempfile
from pathlib import Path

import offline
import pytest

from .relay import Relay

_numbers = itertools.count()


@pytest.fixture(scope="session")
def endpoint():
    if not offline.find_minio():
        pytest.skip("needs MinIO, which scripts/test installs if it finds micromamba")
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder,
        offline.s3_server(Path(folder), "bucket") as endpoint,
    ):
        yield endpoint


@pytest.fixture
def objects(endpoint, monkeypatch):
    """The objects under a new prefix, as the library itself shows them."""
    from obstore.store import from_url

    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    store = from_url(f"s3://bucket/run {next(_numbers)}", client_options={"allow_http": True})
    yield store
    store.delete([found["path"] for found in store.list().collect()])


@pytest.fixture
def url(objects):
    return f"s3://bucket/{objects.prefix}"


@pytest.fixture
def relay(endpoint):
    with Relay(endpoint) as relay:
        yield relay
