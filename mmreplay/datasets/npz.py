"""numpy's .npz format: either one file with all steps, or a folder with a file for each episode."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ..errors import DatasetError
from ..schema.kinds import Text, kind_of
from . import imitation, ogbench
from .export import Export
from .marker import LABEL_PREFIX
from .reading.files import has_files
from .reading.layout import STOPS, array_source
from .reading.npy import MARKER_ARRAY, names_in, npz_files, open_npz
from .reading.options import Options
from .reading.source import Source


def detect(path: Path) -> bool:
    """Whether `path` is named like an .npz file, is a zip file of arrays, or is a folder of files of one dataset."""
    if not has_files(path, [".npz"]):
        return bool(names_in(path))
    first = npz_files(path)[0]
    is_folder_of_datasets = path.is_dir() and (imitation.detect(first) or ogbench.detect(first))
    return not is_folder_of_datasets


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open a file, or a folder of files."""
    source = array_source(path, npz_files(path), lambda file, opened: open_npz(file, opened, options), options)
    source.is_quick_to_reread = True
    if options.alignment is None and ogbench.could_be(npz_files(path)[0]):
        options.warn_once(
            "it has just the arrays of OGBench, in which 'terminals' flags a row with only a final observation, but "
            "each row is read as a step. Pass format='ogbench' if it is from there, and alignment='step' if not"
        )
    return source


def write(export: Export, path: Path) -> None:
    """Write one uncompressed file, with an array for each field and each label, and one of the episodes' ends."""
    marker = export.marker(str, taken=[STOPS], label_prefix=LABEL_PREFIX)
    with zipfile.ZipFile(path, "w") as archive:
        for name, field in export.schema.items():
            kind = kind_of(field)
            dtype = np.dtype(f"U{_longest_text(export, name)}") if isinstance(kind, Text) else kind.dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                shape = (export.count, *kind.shape)
                npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
                for rows, _ in export.blocks([name], share=1 / len(export.schema)):
                    file.write(rows[name].astype(dtype, copy=False).reshape(-1).view(np.uint8).data)
        labels = {name: export.table[label] for name, label in marker.labels.items()}
        labels = {name: values.astype(str) if values.dtype == object else values for name, values in labels.items()}
        for name, array in {**labels, STOPS: export.stops, MARKER_ARRAY: np.array(marker.dumps())}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, array)


def _longest_text(export: Export, name: str) -> int:
    """The length of the longest string in a text field, and at least 1. Raises if numpy would change a string."""
    longest = 1
    for rows, _ in export.blocks([name], share=0):
        if any(text.endswith("\0") for text in rows[name].flat):
            raise DatasetError(f"field {name!r} has text that ends in NUL, which numpy drops: export to Parquet")
        longest = max(longest, *map(len, rows[name].flat))
    return longest
