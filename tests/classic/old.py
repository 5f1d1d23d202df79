"""Writes the files of the original classes."""

import os
import pickle

import joblib
import numpy as np


class RunsCode:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.makedirs, (self.marker, 0o777, True)


def step(n):
    return np.full(3, n, np.float32), n % 4, n + 0.5 if n % 2 else n, np.full(3, n + 1, np.float32), n % 5 == 4


def keyed_step(n):
    return {"n": n}, [{"bid": 0.5}] * (n % 3), {"n": n + 1}, n % 5 == 4


def ring(make, count, capacity):
    return [make(n) for n in sorted(range(max(0, count - capacity), count), key=lambda n: n % capacity)]


def write_split(folder, ext="pkl", make=step, num=18):
    slots = ring(make, num, 12)
    for at, lo in enumerate(range(0, len(slots), 4)):
        part = {"start_buffer": lo, "end_buffer": lo + 4, "buffer": slots[lo : lo + 4]}
        joblib.dump({**part, "num": num, "capacity": 12, "split": 4}, folder / f"memory_{at}.{ext}")


def write_keyed(folder, make=keyed_step, protocol=4):
    saved = {"capacity": 12, "position": 6, "buffer": ring(make, 18, 12)}
    (folder / "memory_3").write_bytes(pickle.dumps(saved, protocol))


def columns():
    return [np.array(column) for column in zip(*map(step, range(6, 18)), strict=True)]


def write_tensor(folder):
    *rest, done = columns()
    for name, rows in zip(("state", "action", "reward", "next_state", "mask"), (*rest, ~done), strict=True):
        np.pad(rows.reshape(12, -1).astype(np.float32), ((0, 3), (0, 0))).dump(folder / f"{name}_imitations.dat")


def write_offline(folder, **more):
    np.save(
        folder / "data.npy", dict(zip(("state", "action", "reward", "nstate", "done"), columns(), strict=True)) | more
    )
    return folder / "data.npy"
