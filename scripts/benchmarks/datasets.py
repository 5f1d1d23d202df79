"""Imports and exports: speed against h5py, and memory and time at ten times the size."""

import os
import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py

from mmreplay import export_dataset, import_dataset

from .data import MILLION, filled
from .harness import Row, in_fresh_process, peak_private_memory, read_through, timed

TARGETS = {"d4rl": "a.hdf5", "minari": "a-v0", "diffusion-policy": "a.zarr", "npz": "a.npz", "parquet": "a.parquet"}


def round_trip(store: str, format: str) -> None:
    target, back = Path(store).with_name(TARGETS[format]), f"{store}-back"
    import_dataset(export_dataset(store, target, format), back).close()
    shutil.rmtree(back)
    shutil.rmtree(target) if target.is_dir() else target.unlink()


def round_trip_memory(store: str, format: str) -> float:
    return peak_private_memory(lambda: round_trip(store, format))


def copy_bytes(source: Path, target: Path) -> None:
    with h5py.File(source) as file, open(target, "wb", buffering=0) as out:
        for dataset in file.values():
            out.write(dataset[:])
        os.fsync(out.fileno())  # as an import does


def run(folder: Path) -> Iterator[Row]:
    for count in (MILLION // 2, 5 * MILLION):
        with filled(folder / "steps", count) as buf:
            buf.snapshot(folder / str(count))
        shutil.rmtree(folder / "steps")
    small, large = str(folder / str(MILLION // 2)), str(folder / str(5 * MILLION))
    source, times = export_dataset(large, folder / "source.hdf5"), []
    for _ in range(3):
        read_through([source])
        times.append(
            (
                timed(lambda: import_dataset(source, folder / "in").close()),
                timed(partial(copy_bytes, source, folder / "plain")),
            )
        )
        shutil.rmtree(folder / "in")
        (folder / "plain").unlink()
    ours, plain = map(statistics.median, zip(*times, strict=True))
    yield Row("import of 5M steps from HDF5", ours, "h5py and a plain write", plain, at_most=3)
    for format in TARGETS:
        memory = {}
        took = {
            s: timed(lambda s=s, f=format, m=memory: m.update({s: in_fresh_process(round_trip_memory, s, f)}))
            for s in (small, large)
        }
        yield Row(f"export and import, {format}, 5M steps", took[large], "at 0.5M", took[small], at_most=12)
        yield Row("its peak private memory", memory[large], "at 0.5M", memory[small], "B", within=40e6)
