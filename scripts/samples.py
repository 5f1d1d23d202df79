"""Small datasets, laid out as their own writers lay them out. The tests, the fuzzer and the benchmarks read them.

Every value says where it belongs. Step t of episode e has the number n = 100 * e + t. Its observation is n, its action
n + 0.25 and its reward n + 0.5, and its frame has the colour `colour(n)`.
"""

import io
import json
import pickle
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import av
import google_crc32c
import h5py
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
from PIL import Image

LENGTHS = (3, 5, 4)
FPS = 10


def numbers(episode: int, rows: int) -> Any:
    return 100 * episode + np.arange(rows)


def obs(n: Any) -> Any:
    return np.stack([n, -np.asarray(n)], -1).astype(np.float32)


def action(n: Any) -> Any:
    return np.stack([n + 0.25] * 2, -1).astype(np.float32)


def reward(n: Any) -> Any:
    return np.asarray(n + 0.5, np.float32)


def colour(n: Any) -> Any:
    return np.stack([n % 100 * 30 % 256, n // 100 * 60 % 256, np.full_like(n, 200)], -1).astype(np.uint8)


def frames(n: Any) -> Any:
    return np.broadcast_to(colour(n)[:, None, None], (len(n), 32, 48, 3)).copy()


def image_file(pixels: Any, format: str = "JPEG") -> bytes:
    Image.fromarray(pixels).save(data := io.BytesIO(), format)
    return data.getvalue()


def _made(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


# LeRobot


def write_video(file: Path, pixels: Any, codec: str = "libx264", fps: int = FPS) -> None:
    with av.open(str(_made(file)), "w") as container:
        stream = container.add_stream(codec, rate=fps, options={"g": "2", "crf": "18"})
        for at, frame in enumerate(pixels):
            if not at:
                context = stream.codec_context
                context.height, context.width, context.pix_fmt = *frame.shape[:2], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def lerobot(
    root: Path,
    version: int,
    lengths: Sequence[int] = LENGTHS,
    *,
    images: str | None = None,
    draw: Callable[[Any], Any] = frames,
    fps: int = FPS,
) -> Path:
    """With `images`, a format of Pillow's, the camera is in the Parquet files. Version 3 has two episodes a file."""
    camera, is_old = "observation.images.top", version == 2
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": ["left", "right"]},
        camera: {"dtype": "image" if images else "video", "shape": next(iter(draw(numbers(0, 1)))).shape},
        "action": {"dtype": "float32", "shape": [2], "names": None},
    }
    place = "chunk-{episode_chunk:03d}" if is_old else "chunk-{chunk_index:03d}"
    name = "episode_{episode_index:06d}" if is_old else "file-{file_index:03d}"
    info: dict[str, Any] = {"codebase_version": "v2.1" if is_old else "v3.0", "fps": fps, "features": features}
    info |= {"total_episodes": len(lengths), "chunks_size": 2, "splits": {"train": "0:2", "test": f"2:{len(lengths)}"}}
    info["data_path"] = f"data/{place}/{name}.parquet"
    info["video_path"] = (
        f"videos/{place}/{{video_key}}/{name}.mp4" if is_old else f"videos/{{video_key}}/{place}/{name}.mp4"
    )
    _made(root / "meta/info.json").write_text(json.dumps(info))

    tasks, listed, size = ["fold the towel", "pour <b>tea</b>"], [], 1 if is_old else 2
    for first in range(0, len(lengths), size):
        where = {"episode_chunk": first // 2, "episode_index": first, "chunk_index": 0, "file_index": first // 2}
        episodes, tables, start = range(len(lengths))[first : first + size], [], 0
        for episode in episodes:
            n, t = numbers(episode, lengths[episode]), np.arange(lengths[episode])
            columns = {"observation.state": obs(n).tolist(), "action": list(action(n)), "next.reward": reward(n)}
            columns |= {"next.done": t >= len(t) - 2, "next.success": (t == 1) & (episode == 1)}
            columns |= {"timestamp": (t / fps).astype(np.float32), "frame_index": t, "episode_index": t * 0 + episode}
            columns |= {"index": t + sum(lengths[:episode]), "task_index": t * 0 + episode % 2}
            if images:
                columns[camera] = [{"bytes": image_file(frame, images), "path": "a"} for frame in draw(n)]
            tables.append(pyarrow.table(columns))
            listed.append({"episode_index": episode, "tasks": [tasks[episode % 2]], "length": len(t)})
            if not is_old:
                for group in ("data", f"videos/{camera}"):
                    listed[-1] |= {f"{group}/chunk_index": 0, f"{group}/file_index": first // 2}
                listed[-1][f"videos/{camera}/from_timestamp"] = start / fps
            start += len(t)
        file = _made(root / info["data_path"].format(**where))
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), file, row_group_size=max(4, start // 3))
        if not images:
            pixels = (frame for episode in episodes for frame in draw(numbers(episode, lengths[episode])))
            write_video(root / info["video_path"].format(video_key=camera, **where), pixels, fps=fps)

    if is_old:
        (root / "meta/episodes.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in listed))
        lines = [json.dumps({"task_index": at, "task": task}) for at, task in enumerate(tasks)]
        (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        pandas.DataFrame(listed).to_parquet(_made(root / "meta/episodes/chunk-000/file-000.parquet"))
        pandas.DataFrame({"task_index": [0, 1]}, index=tasks).to_parquet(root / "meta/tasks.parquet")
    return root


# RLDS


def _varint(number: int) -> bytes:
    number, data = number % 2**64, b""
    while number > 127:
        data, number = data + bytes([number & 127 | 128]), number >> 7
    return data + bytes([number])


def _part(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def example(features: dict[str, Any]) -> bytes:
    """A `tf.train.Example`, in protobuf's encoding. Each value is a list of bytes, or an array."""
    entries = b""
    for key, values in features.items():
        if isinstance(values, list):
            feature = _part(1, b"".join(_part(1, value) for value in values))
        elif values.dtype.kind == "f":
            feature = _part(2, _part(1, values.astype("<f4").tobytes()))
        else:
            feature = _part(3, _part(1, b"".join(map(_varint, values.astype(np.int64).ravel().tolist()))))
        entries += _part(1, _part(1, key.encode()) + _part(2, feature))
    return _part(1, entries)


def tfrecord(records: Sequence[bytes]) -> bytes:
    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def tensor(dtype: str, *shape: int, encoding: str = "none") -> dict[str, Any]:
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def rlds(
    root: Path,
    lengths: Sequence[int] = LENGTHS,
    *,
    sets_is_last: bool = True,
    change: Callable[[dict[str, Any], dict[str, Any], Any], None] | None = None,
) -> Path:
    """The last episode is the split "val", and the others are in two shards of "train". Odd episodes terminate.

    `change` may alter the description of the steps and an episode's features, and is also given its numbers.
    """

    def group(**features: Any) -> dict[str, Any]:
        return {"featuresDict": {"features": features}}

    camera = {"image": {"shape": {"dimensions": ["32", "48", "3"]}, "dtype": "uint8"}}
    observation = group(state=tensor("float32", 2), image=camera, grid=tensor("int16", 2, 2, encoding="zlib"))
    steps = {"observation": observation, "action": tensor("float32", 2), "reward": tensor("float32")}
    steps |= {name: tensor("bool") for name in ("is_first", "is_last", "is_terminal")} | {"instruction": {"text": {}}}
    records = []
    for episode, length in enumerate(lengths):
        n = numbers(episode, length + sets_is_last)
        is_last = (n == n[-1]) & sets_is_last
        values = {"observation/state": obs(n), "action": action(n), "reward": reward(n) * ~is_last}
        values["observation/image"] = list(map(image_file, frames(n)))
        values["observation/grid"] = [zlib.compress(np.full((2, 2), -one % 999, np.int16).tobytes()) for one in n]
        values |= {"is_first": n == n[0], "is_last": is_last, "is_terminal": (n == n[-1]) & (episode % 2 == 1)}
        values["instruction"] = ["plie la serviette é".encode()] * len(n)
        features = {f"steps/{key}": value for key, value in values.items()}
        features |= {"episode_metadata/success": np.array([episode == 1]), "episode_metadata/length": np.array([-1])}
        if change:
            change(steps, features, n)
        records.append(example(features))
    half = len(records) // 2
    shards = {"train": [records[:half], records[half:-1]], "val": [records[-1:]]}
    for split, parts in shards.items():
        for at, part in enumerate(parts):
            _made(root / f"toy-{split}.tfrecord-{at:05}-of-{len(parts):05}").write_bytes(tfrecord(part))
    splits = [{"name": split, "shardLengths": [str(len(part)) for part in parts]} for split, parts in shards.items()]
    (root / "dataset_info.json").write_text(json.dumps({"name": "toy", "fileFormat": "tfrecord", "splits": splits}))
    metadata = group(success=tensor("bool"), length=tensor("int64"))
    described = group(steps={"sequence": {"feature": group(**steps), "length": "-1"}}, episode_metadata=metadata)
    (root / "features.json").write_text(json.dumps(described))
    return root


# HDF5


def robomimic(file: Path, kind: str = "robomimic", lengths: Sequence[int] = LENGTHS) -> Path:
    """`kind` may also be "libero" or "isaac". The demonstrations have the numbers 8, 9, 10 and so on."""
    with h5py.File(_made(file), "w") as handle:
        data = handle.create_group("data")
        data.attrs["env_args"] = '{"env_name": "Lift"}'
        for episode, length in enumerate(lengths):
            demo, n = data.create_group(f"demo_{episode + 8}"), numbers(episode, length)
            demo.attrs["num_samples"] = length
            if kind == "libero":  # it has one more action, from before the first observation
                n = numbers(episode, length + 1)
                demo.update({"obs/pos": obs(n), "actions": action(n - 1), "states": n - 1, "rewards": reward(n - 1)})
                demo["dones"] = (n == n[-1]).astype(np.uint8)
            elif kind == "isaac":
                demo.update({"obs/pos": obs(n), "actions": action(n), "initial_state/pose": obs(n[:1])})
                demo.attrs.update(success=episode == 1, seed=7)
            else:
                demo.update({"obs/pos": obs(n), "next_obs/pos": obs(n + 1), "actions": action(n), "states": n})
                demo.update({"rewards": reward(n), "dones": (n >= n[-2]) * (episode == 1) * 1})
        if kind == "libero":
            task = json.dumps({"language_instruction": f'"open the {file.stem}"'})
            data.attrs.update(problem_info=task, bddl_file_name="a.bddl", num_demos=len(lengths))
        elif kind == "robomimic":
            handle.update({"mask/train": np.array([b"demo_8", b"demo_10"]), "mask/valid": np.array([b"demo_9"])})
    return file


def maniskill(file: Path, *, has_obs: bool = True) -> Path:
    with h5py.File(_made(file), "w") as handle:
        for episode, length in enumerate(LENGTHS):
            group, rows = handle.create_group(f"traj_{episode + 8}"), numbers(episode, length + 1)
            n = rows[:-1]
            group.update({"actions": action(n), "env_states/cube": rows, "success": (n > n[0]) & (episode == 1)})
            group.update({"terminated": group["success"][:], "truncated": (n == n[-1]) & (episode == 0)})
            if has_obs:
                group.update({"obs": obs(rows), "rewards": reward(n)})
            else:
                group.create_group("obs")
    episodes = [{"episode_id": at + 8, "episode_seed": at, "success": at == 1} for at in range(len(LENGTHS))]
    file.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes}))
    return file


def aloha(root: Path, *, compress: bool = True) -> Path:
    for episode, length in enumerate(LENGTHS):
        n = numbers(episode, length)
        with h5py.File(_made(root / f"episode_{episode + 8}.hdf5"), "w") as handle:
            handle.attrs.update(sim=False, compress=compress)
            handle.update({"action": action(n), "observations/qpos": obs(n)})
            files = list(map(image_file, frames(n)))
            padded = np.array([list(file.ljust(999 + episode, b"\0")) for file in files], np.uint8)
            handle["observations/images/top"] = padded if compress else frames(n)
            if compress:
                handle["compress_len"] = [list(map(len, files))]
    return root


def d3rlpy(file: Path, *, tuples: bool = False) -> Path:
    with h5py.File(_made(file), "w") as handle:
        handle.update({"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"})
        handle["num_episodes"] = len(LENGTHS)
        for e, length in enumerate(LENGTHS):
            n = numbers(e, length)
            handle.update({f"actions_{e}": action(n), f"rewards_{e}": reward(n)[:, None], f"terminated_{e}": e == 1})
            handle.update(
                {f"observations_{e}_0": obs(n), f"observations_{e}_1": n} if tuples else {f"observations_{e}": obs(n)}
            )
    return file


def tianshou(file: Path, rings: Sequence[Sequence[int]], size: int) -> Path:
    """Each ring of `size` slots has had the steps with these numbers. A step whose number ends in 2 terminates."""
    n, last_index = np.zeros(len(rings) * size, int), []
    for at, steps in enumerate(rings):
        for count, step in enumerate(steps):
            n[at * size + count % size] = step
        last_index.append(at * size + max(0, len(steps) - 1) % size)
    with h5py.File(_made(file), "w") as handle:
        handle.update({"_indices": np.arange(len(n)), "last_index": last_index})
        handle.attrs.update(maxsize=len(n), _size=min(len(rings[0]), size) if len(rings) == 1 else 0)
        if len(rings) > 1:
            handle.update({"_offset": np.arange(len(rings)) * size, "_lengths": [min(len(one), size) for one in rings]})
        steps = handle.create_group("_meta")
        steps.update({"obs": obs(n), "obs_next": obs(n + 1), "act": action(n), "rew": reward(n), "info/id": n})
        steps.update({"terminated": n % 10 == 2, "truncated": n < 0, "done": n % 10 == 2})
        steps["info/word"] = np.frombuffer(pickle.dumps(np.array([f"w{k}" if k else None for k in n], object)), np.byte)
        steps["info/word"].attrs["__data_type__"] = "pickled_ndarray"
    return file


# numpy


def dreamer_rows(episode: int, length: int, *, action_leads: bool, terminates: bool) -> dict[str, Any]:
    """One episode, with a row for the reset."""
    n = numbers(episode, length + 1)
    is_first, is_last = n == n[0], n == n[-1]
    actions = action(n - 1) * ~is_first[:, None] if action_leads else action(n) * ~is_last[:, None]
    rows = {"observation": obs(n), "action": actions, "reward": reward(n - 1) * ~is_first}
    return rows | {"is_first": is_first, "is_last": is_last, "is_terminal": is_last & terminates}


def dreamer(root: Path, kind: str) -> Path:
    """`kind` is "episodes", "drq", or "chunks" of 4 rows, from two environments. The second episode terminates."""
    episodes = [dreamer_rows(e, n, action_leads=kind != "chunks", terminates=e == 1) for e, n in enumerate(LENGTHS)]
    root.mkdir(parents=True)
    for episode, rows in enumerate(episodes if kind != "chunks" else ()):
        if kind == "drq":
            discount = 1.0 - rows["is_terminal"][:, None]
            rows = {name: rows[name] for name in ("observation", "action", "reward")} | {"discount": discount}
        np.savez_compressed(root / f"20240101T000000_{episode + 8}_{LENGTHS[episode]}.npz", **rows)
    for env, some in enumerate([episodes[:2], episodes[2:]] if kind == "chunks" else ()):
        rows = {name: np.concatenate([episode[name] for episode in some]) for name in some[0]}
        for at, lo in enumerate(range(0, len(rows["reward"]), 4)):
            chunk = {name: values[lo : lo + 4] for name, values in rows.items()}
            name = f"20240101T00000{at}F00{env}-id{env}x{at}-id{env}x{at + 1}-{len(chunk['reward'])}.npz"
            np.savez_compressed(root / name, **chunk)
    return root


def imitation(file: Path) -> Path:
    rows = [numbers(episode, length + 1) for episode, length in enumerate(LENGTHS)]
    n = np.concatenate([some[:-1] for some in rows])
    arrays = {"obs": obs(np.concatenate(rows)), "acts": action(n), "rews": reward(n), "infos": [{}] * len(n)}
    np.savez_compressed(_made(file), **arrays, indices=np.cumsum(LENGTHS)[:-1], terminal=[False, True, False])
    return file


def trajectories(lengths: Sequence[int] = LENGTHS) -> list[dict[str, Any]]:
    """As Decision Transformer pickles them. The second one terminates."""
    return [
        {"observations": obs(n), "next_observations": obs(n + 1), "actions": action(n), "rewards": reward(n)}
        | {"terminals": (n == n[-1]) & (n[0] == 100)}
        for n in map(numbers, range(len(lengths)), lengths)
    ]


def table(lengths: Sequence[int] = LENGTHS) -> Any:
    """A log with a column for each number. The second episode terminates."""
    n = np.concatenate([numbers(episode, length) for episode, length in enumerate(lengths)])
    columns = {"episode": np.repeat(range(len(lengths)), lengths), "obs_0": n * 1.0, "obs_1": n * -1.0}
    columns |= {
        "action_0": n + 0.25,
        "action_1": n + 0.25,
        "reward": n + 0.5,
        "done": np.arange(len(n)) == sum(lengths[:2]) - 1,
    }
    return pandas.DataFrame(columns)
