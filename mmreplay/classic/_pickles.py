"""Reading pickles without running what they name."""

import codecs
import contextlib
import importlib
import inspect
import io
import math
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._util.optional import require
from ..errors import DatasetError

_PLAIN = {
    "builtins": ("set", "frozenset", "list", "tuple", "dict", "complex", "bytes", "bytearray"),
    "collections": ("OrderedDict", "deque"),
    "datetime": ("datetime", "date", "time", "timedelta", "timezone"),
    "numpy._core.multiarray": ("scalar",),
    "numpy._core.numeric": ("_frombuffer",),
}
# Pickles only pass `ndarray` as an argument. Called, it would take any bytes for pointers to objects.
_NDARRAY = object()
_PIECE = 1 << 24
_ENCODING = "latin1"  # how numpy reads the arrays that Python 2 wrote


def _admit(module: str, name: str) -> Any:
    place = "builtins" if module == "__builtin__" else module.replace("numpy.core.", "numpy._core.")
    if name in _PLAIN.get(place, ()):
        found = getattr(importlib.import_module(place), name)
        # A pickle can set attributes on a function, so it gets one of its own.
        return found if isinstance(found, type) else lambda *args: found(*args)
    if (place, name) == ("numpy", "ndarray"):
        return _NDARRAY
    if (place, name) == ("numpy", "dtype"):
        return lambda spec, *_: np.dtype(spec, copy=True)
    if (place, name) == ("numpy._core.multiarray", "_reconstruct"):
        return lambda *_: np.empty(0, np.int8)
    if (place, name) == ("_codecs", "encode"):
        return lambda text, _: codecs.encode(text, "latin1")
    raise DatasetError(
        f"its pickle names {module}.{name}, expected only plain containers, datetimes and numpy arrays; "
        "trust=True loads it, and runs whatever code it holds"
    )


def _dtype_state(dtype: np.dtype[Any], state: Any) -> Any:
    """numpy believes a pickled dtype's sizes and flags. So make the dtype anew, and take the state from that."""
    _, order, subarray, names, fields, size, _, _, *more = state
    if names is not None:
        formats, offsets = ([fields[name][at] for name in names] for at in (0, 1))
        sound = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    elif subarray is not None:
        sound = np.dtype(subarray)
    elif dtype.kind in "mM":
        unit, count = more[0][1][:2]
        sound = np.dtype(f"{order}{dtype.kind}8[{count}{unit if isinstance(unit, str) else unit.decode()}]")
    else:
        sound = dtype.newbyteorder(order)
    if (sound.kind, sound.itemsize) != (dtype.kind, dtype.itemsize):
        raise ValueError(f"the dtype {dtype} has the state of {sound}")
    return sound.__reduce__()[2]


class _Bounded:
    """A file of which `read` takes no more memory than there are bytes, whatever length a pickle claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._read, self.readline = file.read, file.readline

    def read(self, size: int) -> bytes:
        if size <= _PIECE:
            return self._read(size)
        data = io.BytesIO()
        while piece := self._read(min(size - data.tell(), _PIECE)):
            data.write(piece)
        return data.getvalue()


class _Restricted(pickle._Unpickler):
    """Python's unpickler, since the one in C hands numpy any state, and fills a memo as large as any index it reads."""

    dispatch = pickle._Unpickler.dispatch.copy()
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(_Bounded(file), encoding=_ENCODING)

    def find_class(self, module: str, name: str) -> Any:
        return _admit(module, name)

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            self.stack[-1] = _dtype_state(target, state)
        elif isinstance(target, np.ndarray):
            shape, dtype, _, data = state[-4:]
            if target.size or len(data) != math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize):
                raise ValueError(f"an array's data does not fill its shape, {shape}")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray  # type: ignore[assignment]


class _Joblib(_Restricted):
    """joblib writes an array's bytes between the opcodes, right after a wrapper that describes them."""

    dispatch = _Restricted.dispatch.copy()

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.file_handle, self.np = file, np
        self._stand_in: Any = type("Wrapper", (), {})
        self._wrapper = require("joblib.numpy_pickle", "classic").NumpyArrayWrapper
        # From joblib 1.5 on, `read_array` is told whether to swap bytes.
        self._swap = [True] * (len(inspect.signature(self._wrapper.read_array).parameters) - 2)

    def find_class(self, module: str, name: str) -> Any:
        return (
            self._stand_in if (module, name) == ("joblib.numpy_pickle", "NumpyArrayWrapper") else _admit(module, name)
        )

    def _build(self) -> None:
        super()._build()
        found = self.stack[-1]
        if found.__class__ is not self._stand_in:
            return
        if np.dtype(found.dtype).hasobject:  # a nested pickle, which some releases of joblib load with no limits
            self.stack[-1] = _Restricted(self.file_handle).load()
        else:
            padding = getattr(found, "numpy_array_alignment_bytes", None)
            wrapper = self._wrapper(np.ndarray, found.shape, found.order, np.dtype(found.dtype), False, padding)
            self.stack[-1] = wrapper.read_array(self, *self._swap)

    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the contents becomes a `DatasetError` that names the file."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"cannot read {path}: {error}") from None
    except (ImportError, FileNotFoundError, PermissionError, Warning):
        raise
    except Exception as error:
        raise DatasetError(f"cannot read {path}: it is damaged or cut short ({error!r:.200})") from error


def _load(file: IO[bytes], trust: bool) -> Any:
    return pickle.load(file, encoding=_ENCODING) if trust else _Restricted(file).load()


def load_pickle(path: Path, trust: bool) -> Any:
    with reading(path), open(path, "rb") as file:
        return _load(file, trust)


def load_npy(path: Path, trust: bool) -> Any:
    """The one object that `np.save` pickled."""
    with reading(path), open(path, "rb") as file:
        if not holds_one_object(file):
            raise DatasetError("it holds an array, expected one pickled dict")
        return _load(file, trust).item()


def holds_one_object(file: IO[bytes]) -> bool:
    """Read past the header of a .npy file. Raises `ValueError` if it has none."""
    npy: Any = np.lib.format
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    return bool(dtype.hasobject) and shape in ((), (1,))


def load_joblib(path: Path, trust: bool) -> Any:
    tools = require("joblib.numpy_pickle_utils", "classic")
    with reading(path), open(path, "rb") as file:
        if trust:
            return require("joblib", "classic").load(path)
        if (compressor := tools._COMPRESSORS.get(tools._detect_compressor(file))) is None:
            return _Joblib(file).load()
        with tools._buffered_read_file(compressor.decompressor_file(file)) as inner:
            found = _Joblib(inner).load()
            inner.read()  # the checksum comes last
            return found
