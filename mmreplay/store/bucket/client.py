"""A prefix in a bucket, reached through obstore.

The library's errors can quote a request, and with it a key or a token. So none of them leaves this module: each is
replaced by one that has only the status and the error code of the answer.
"""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from ..._util.optional import require
from ..._util.paths import AnyPath, absolute
from ..._util.threads import interruptibly
from ...errors import StoreNotFoundError

T = TypeVar("T")

PARALLEL = 8
"""How many objects are transferred at once."""
BLOCK_BYTES = 8 << 20
"""The most that one request carries, unless a file would need too many parts."""
MOST_COPIED_BYTES = 4 << 30  # S3 copies at most 5 GB in one request
_CACHED_BYTES = 256 << 10  # so much is hashed and written at a time, while the processor still has it at hand
_MOST_PARTS = 9000  # S3 takes 10,000

_URL = re.compile(r"([A-Za-z][\w+.-]*)://([^/]*)/?(.*?)/*", re.DOTALL)
_SCHEMES = ("s3", "gs", "az")
# Plain HTTP is used only if the user's endpoint says so. The timeout is for one request, of which many share the line.
_CLIENT_OPTIONS = {"allow_http": True, "timeout": "120s"}

_first_user: list[int] = []  # the process in which the library started its threads


def locate(path: AnyPath, storage_options: Mapping[str, Any] | None) -> "str | Bucket":
    """A local path made absolute, or the bucket that a URL names."""
    text = os.fspath(path)
    return Bucket(text, storage_options or {}) if _URL.fullmatch(text) else absolute(text)


class Bucket:
    """Keys are relative to the URL. A missing object raises `FileNotFoundError`."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        match = _URL.fullmatch(url)
        assert match is not None
        scheme, name, self._prefix = match[1].lower(), match[2], match[3]
        if scheme not in _SCHEMES:
            raise ValueError(f"got a URL of {scheme}://, expected a local path, or a URL of s3://, gs:// or az://")
        if not re.fullmatch(r"[\w.-]+", name) or "?" in self._prefix:
            raise ValueError(
                f"got a URL that is not of the form {scheme}://bucket/prefix. Credentials belong in the environment or "
                "in storage_options, and never in the URL"
            )
        self._top = f"{scheme}://{name}"
        require_valid_key(self._prefix or name, self.url)
        library = require("obstore.store", "buckets")
        if _first_user and _first_user[0] != os.getpid():
            raise RuntimeError(
                f"cannot reach {self.url} from this process, which was forked after its parent had used a bucket: "
                'obstore would hang. Start the process with the method "spawn" or "forkserver"'
            )
        _first_user[:] = [os.getpid()]
        options = {**storage_options, "client_options": _CLIENT_OPTIONS | (storage_options.get("client_options") or {})}
        self._store = self._explained(lambda: library.from_url(self._top, **options), "", is_request=False)

    @property
    def url(self) -> str:
        return f"{self._top}/{self._prefix}".rstrip("/")

    def __str__(self) -> str:
        return self.url

    def inside(self, name: str) -> Self:
        inner = copy.copy(self)
        inner._prefix = self._key(name)
        return inner

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    # Reading

    def sizes(self, most: int | None = None) -> dict[str, int]:
        """The size of each object, by its key. With `most`, it may stop after so many."""

        def listing() -> dict[str, int]:
            sizes: dict[str, int] = {}
            for page in self._store.list(self._prefix or None, chunk_size=1000):
                sizes |= {found["path"][len(self._prefix) :].lstrip("/"): found["size"] for found in page}
                if most is not None and len(sizes) > most:
                    break
            sizes.pop("", None)  # a web console marks a folder with an empty object
            return sizes

        return self._call(listing, "")

    def folders(self) -> list[str]:
        found = self._call(lambda: self._store.list_with_delimiter(self._prefix or None), "")
        return [prefix.rstrip("/").rpartition("/")[2] for prefix in found["common_prefixes"]]

    def read(self, key: str) -> bytes:
        return self._call(lambda: bytes(self._store.get(self._key(key)).bytes()), key)

    def read_blocks(self, key: str, size: int) -> Iterator[memoryview]:
        """An object that is known to have at least `size` bytes. One that has become shorter gives fewer."""
        for start in range(0, size, BLOCK_BYTES):
            options = {"range": (start, min(size, start + BLOCK_BYTES))}
            answer = self._call(functools.partial(self._store.get, self._key(key), options=options), key)
            blocks = iter(answer.stream(min_chunk_size=_CACHED_BYTES))
            # Not interruptibly, since a thread for each block would take longer than the block.
            while (block := self._explained(functools.partial(next, blocks, None), key)) is not None:
                yield memoryview(block)

    # Writing

    def write(self, key: str, data: bytes | bytearray) -> None:
        self._call(lambda: self._store.put(self._key(key), data, use_multipart=False), key)

    def write_blocks(self, key: str, blocks: Iterable[bytes | bytearray], size: int) -> None:
        """Upload in parts. The object appears only when it is complete."""
        options = {"chunk_size": max(BLOCK_BYTES, size // _MOST_PARTS), "max_concurrency": 2}
        failures: list[BaseException] = []

        def watched() -> Iterator[bytes | bytearray]:
            try:
                yield from blocks
            except (Exception, KeyboardInterrupt) as error:  # the caller's own, which must come back as it is
                failures.append(error)
                raise

        try:
            self._call(lambda: self._store.put(self._key(key), watched(), use_multipart=True, **options), key)
        finally:
            if failures:
                raise failures[0] from None

    def copy(self, key: str, source: "Bucket", source_key: str) -> None:
        """Have the server copy an object of the same bucket."""
        self._call(lambda: self._store.copy(source._key(source_key), self._key(key)), key)

    def delete(self, keys: Iterable[str]) -> None:
        """The keys must exist, since some stores refuse one that does not."""
        if paths := [self._key(key) for key in keys]:
            self._call(lambda: self._store.delete(paths), "")

    def _call(self, request: Callable[[], T], key: str) -> T:
        return self._explained(lambda: interruptibly(request), key)

    def _explained(self, action: Callable[[], T], key: str, *, is_request: bool = True) -> T:
        try:
            return action()
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            explained = self._explain(error, f"{self.url}/{key}".rstrip("/"), is_request)
        raise explained  # outside the handler, so that it has no link to the library's error

    def _explain(self, error: BaseException, url: str, is_request: bool) -> Exception:
        text, kind = str(error), type(error).__name__
        status, code = re.search(r"status code: (\d{3})\b", text), re.search(r"<Code>(\w{1,64})</Code>", text)
        answer = " ".join(found[1] for found in (status, code) if found)
        if not is_request or kind == "PanicException":
            cause = re.search(r"key: '\w{1,64}' is not valid|Account must be specified", text)
            return ValueError(
                f"the settings for {url} are not valid ({cause[0] if cause else kind}). Check the endpoint and the "
                "other values in the environment, and that storage_options has keywords of obstore's `from_url`"
            )
        if re.search("NoSuchBucket|ContainerNotFound", answer) or (answer.startswith("404") and url == self.url):
            return StoreNotFoundError(f"the bucket {self._top} does not exist ({answer}); create it, or check its name")
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(f"{url} does not exist")
        if answer.startswith(("401", "403")) or kind in ("PermissionDeniedError", "UnauthenticatedError"):
            return PermissionError(
                f"the credentials for {url} were refused ({answer or kind}). They come from the environment or "
                "storage_options, and must allow listing and reading, and for a snapshot writing and deleting"
            )
        if answer:
            return OSError(f"the server of {url} answered {answer}; check the region and the endpoint, or try again")
        return ConnectionError(
            f"the request for {url} got no usable answer ({kind}). Check the network, the endpoint and the region, and "
            "that the environment or storage_options has credentials"
        )


def require_valid_key(key: str, where: str) -> None:
    if any(part in ("", ".", "..") or not part.isprintable() for part in key.split("/")):
        raise ValueError(
            f"got {key!r} for {where!r}, expected a key with no control character, and no part that is empty, . or .."
        )
