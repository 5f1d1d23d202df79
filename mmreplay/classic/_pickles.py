"""Loading pickles from untrusted files, without running the code that they may name."""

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

_ALLOWED = {
    "builtins": ("set", "frozenset", "list", "tuple", "dict", "complex", "bytes", "bytearray"),
    "collections": ("OrderedDict", "defaultdict", "deque"),
    "datetime": ("datetime", "date", "time", "timedelta", "timezone"),
    "numpy._core.multiarray": ("scalar",),
    "numpy._core.numeric": ("_frombuffer",),
}
# A placeholder for `np.ndarray`, which a genuine pickle only passes as an argument. If a pickle could call the real
# class, it could have arbitrary bytes treated as pointers to objects.
_NDARRAY = object()
_MAX_READ_BYTES = 1 << 24
_ENCODING = "latin1"  # numpy needs this to read the arrays that Python 2 pickled


def _allowed_global(module: str, name: str) -> Any:
    """The object that a pickle gets for the global `module.name`. Raises `DatasetError` if it is not allowed."""
    # Python 2 and numpy 1 had other names for these modules.
    current = "builtins" if module == "__builtin__" else module.replace("numpy.core.", "numpy._core.")
    if name in _ALLOWED.get(current, ()):
        found = getattr(importlib.import_module(current), name)
        # A pickle can set attributes on a function, so it is given a wrapper and not the function itself.
        return found if isinstance(found, type) else lambda *args: found(*args)
    if (current, name) == ("numpy", "ndarray"):
        return _NDARRAY
    if (current, name) == ("numpy", "dtype"):
        return lambda spec, *_: np.dtype(spec, copy=True)
    if (current, name) == ("numpy._core.multiarray", "_reconstruct"):
        return lambda *_: np.empty(0, np.int8)
    if (current, name) == ("_codecs", "encode"):
        return lambda text, _: codecs.encode(text, "latin1")
    raise DatasetError(
        f"its pickle names {module}.{name}, expected only plain containers, datetimes and numpy arrays; "
        "trust=True loads it, and runs whatever code it holds"
    )


def _dtype_from_state(dtype: np.dtype[Any], state: Any) -> np.dtype[Any]:
    """A new dtype that is `dtype` with its pickled state.

    It is built through the constructor, because `__setstate__` does not check the sizes and flags that it is given.
    """
    _version, order, subarray, names, fields, size, _alignment, _flags, *metadata = state
    if names is not None:
        formats = [fields[name][0] for name in names]
        offsets = [fields[name][1] for name in names]
        rebuilt = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    elif subarray is not None:
        rebuilt = np.dtype(subarray)
    elif dtype.kind in "mM":
        unit, count = metadata[0][1][:2]
        if not isinstance(unit, str):
            unit = unit.decode()
        rebuilt = np.dtype(f"{order}{dtype.kind}8[{count}{unit}]")
    else:
        rebuilt = np.dtype(dtype.newbyteorder(order).str)
    if (rebuilt.kind, rebuilt.itemsize) != (dtype.kind, dtype.itemsize):
        raise ValueError(f"the dtype {dtype} has the state of {rebuilt}")
    return rebuilt


class _BoundedReader:
    """Wraps a file so that `read` allocates memory only for bytes that exist, whatever length a pickle claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._read = file.read
        self.readline = file.readline

    def read(self, size: int) -> bytes:
        if size <= _MAX_READ_BYTES:
            return self._read(size)
        data = io.BytesIO()
        while part := self._read(min(size - data.tell(), _MAX_READ_BYTES)):
            data.write(part)
        return data.getvalue()


class _RestrictedUnpickler(pickle._Unpickler):
    """An unpickler that loads only plain containers, datetimes and numpy's arrays and scalars.

    It extends the unpickler written in Python. The one in C passes any state to numpy unchecked, and allocates a memo
    as large as any index that it reads.
    """

    dispatch = pickle._Unpickler.dispatch.copy()
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(_BoundedReader(file), encoding=_ENCODING)

    def find_class(self, module: str, name: str) -> Any:
        return _allowed_global(module, name)

    def _build(self) -> None:
        """The opcode BUILD, which first checks the state of a dtype or an array."""
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            # The dtype is replaced and not changed, or the bytes of an array that already has it could become pointers.
            self._replace_built(target, _dtype_from_state(target, state))
            return
        if isinstance(target, np.ndarray):
            shape, dtype, _, data = state[-4:]
            # The data is a list of the elements if they hold objects, and otherwise bytes.
            if target.size or len(data) != math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize):
                raise ValueError(f"an array's data does not fill its shape, {shape}")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    def _replace_built(self, target: object, new: object) -> None:
        """Finish a BUILD of `target` by putting `new` in its place, on the stack and for later references to it."""
        self.stack[-2:] = [new]
        for key in reversed(self.memo):  # it is nearly always one of the newest
            if self.memo[key] is target:
                self.memo[key] = new
                break

    def _bytearray(self) -> None:
        """The opcode BYTEARRAY8. Python's own version allocates the claimed length before it reads."""
        length = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(length)))

    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray  # type: ignore[assignment]


class _JoblibUnpickler(_RestrictedUnpickler):
    """The restricted unpickler for joblib's files.

    joblib writes an array's bytes between the opcodes, right after a `NumpyArrayWrapper` that describes them. The
    pickle builds an inert stand-in for that wrapper, and only the array's layout is taken from it.
    """

    dispatch = _RestrictedUnpickler.dispatch.copy()

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        # joblib's `read_array` looks these two up on the unpickler.
        self.file_handle = file
        self.np = np
        self._stand_in: Any = type("Wrapper", (), {})
        self._wrapper_class = require("joblib.numpy_pickle", "classic").NumpyArrayWrapper
        # From joblib 1.5 on, `read_array` has a third parameter: whether to convert to the native byte order.
        self._byte_order_args = [True] * (len(inspect.signature(self._wrapper_class.read_array).parameters) - 2)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("joblib.numpy_pickle", "NumpyArrayWrapper"):
            return self._stand_in
        return _allowed_global(module, name)

    def _build(self) -> None:
        super()._build()
        built = self.stack[-1]
        if built.__class__ is not self._stand_in:
            return
        dtype = np.dtype(built.dtype)
        if dtype.hasobject:  # the array is a nested pickle, which some releases of joblib load without restrictions
            self.stack[-1] = _RestrictedUnpickler(self.file_handle).load()
        else:
            alignment = getattr(built, "numpy_array_alignment_bytes", None)
            wrapper = self._wrapper_class(np.ndarray, built.shape, built.order, dtype, False, alignment)
            self.stack[-1] = wrapper.read_array(self, *self._byte_order_args)

    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error that is caused by the contents of the file into a `DatasetError` that names the file."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"cannot read {path}: {error}") from None
    except (ImportError, FileNotFoundError, PermissionError, Warning):
        raise
    except Exception as error:
        raise DatasetError(f"cannot read {path}: it is damaged or cut short ({error!r:.200})") from error


def unpickle(file: IO[bytes], trust: bool) -> Any:
    """Load one pickle from an open file."""
    if not trust:
        return _RestrictedUnpickler(file).load()
    try:
        return pickle.load(file, encoding=_ENCODING)
    except AttributeError as error:
        raise DatasetError(
            f"its pickle needs a class that is not here ({error}); load it where that is defined"
        ) from None


def load_pickle(path: Path, trust: bool) -> Any:
    """Load a pickle file. With `trust` nothing is restricted, and the file can run code."""
    with reading(path), open(path, "rb") as file:
        return unpickle(file, trust)


def load_npy(path: Path, trust: bool) -> Any:
    """Load the single object that `np.save` pickled into a .npy file."""
    with reading(path), open(path, "rb") as file:
        if not holds_one_object(file):
            raise DatasetError("it holds an array, expected one pickled dict")
        return unpickle(file, trust).item()


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the start of a .npy file: the shape, whether the order is Fortran's, and the dtype."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read_header(file)


def holds_one_object(file: IO[bytes]) -> bool:
    """Read a .npy header, and say whether a single pickled object follows. Raises `ValueError` on a bad header."""
    shape, _, dtype = npy_header(file)
    return bool(dtype.hasobject) and shape in ((), (1,))


def load_joblib(path: Path, trust: bool) -> Any:
    """Load a file that `joblib.dump` wrote, which may be compressed."""
    tools = require("joblib.numpy_pickle_utils", "classic")
    with reading(path), open(path, "rb") as file:
        if trust:
            return require("joblib", "classic").load(path)
        compressor = tools._COMPRESSORS.get(tools._detect_compressor(file))
        if compressor is None:
            return _JoblibUnpickler(file).load()
        with tools._buffered_read_file(compressor.decompressor_file(file)) as decompressed:
            loaded = _JoblibUnpickler(decompressed).load()
            decompressed.read()  # the checksum is verified only at the end of the file
            return loaded
