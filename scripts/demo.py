"""Two actor processes play CartPole into one store while a learner samples it. One actor is killed and restarted."""

import multiprocessing
import sys
import tempfile
import time
import zlib
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium
import numpy as np
import zarr
from rich.progress import Progress

from mmreplay import ReplayBuffer

STEPS, CAPACITY, SPLIT = 60_000, 50_000, 5_000
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def digest(step: dict[str, Any]) -> int:
    return zlib.crc32(np.hstack([step[name] for name in FIELDS], dtype=float))


def act(path: str, seed: int, report: Connection) -> None:
    env, buf = gymnasium.make("CartPole-v1"), ReplayBuffer(path)
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    while buf.stop < STEPS:
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = dict(zip(FIELDS, (obs, action, reward, next_obs, terminated, truncated), strict=True))
        report.send((buf.add(step), digest(step)))
        obs = next_obs
        if terminated or truncated:
            buf.end_episode(seed=seed)
            obs, _ = env.reset()


def play(path: str) -> dict[int, int]:
    """Be the learner. Returns the digest of each step that an actor reported, by id."""
    context, actors, reported = multiprocessing.get_context("spawn"), {}, {}

    def start(seed: int) -> BaseProcess:
        ours, theirs = context.Pipe(duplex=False)
        actors[ours] = actor = context.Process(target=act, args=(path, seed, theirs), daemon=True)
        actor.start()
        return actor

    with ReplayBuffer(path, CAPACITY, SPLIT, seed=0, history=True) as buf, Progress() as progress:
        bar, victim, batches = progress.add_task("Playing", total=STEPS), [start(1), start(2)][1:], 0
        buf.wait(256, timeout=60)
        while actors:
            batch, batches = buf.sample(256), batches + 1
            # In CartPole, the cart moves by 0.02 times its speed. A torn or mixed row would not.
            np.testing.assert_allclose(batch["next_obs"][:, 0], batch["obs"][:, :2] @ [1, 0.02], atol=1e-5)
            for pipe in wait(list(actors), 1):
                try:
                    for _ in range(200):
                        if pipe.poll():
                            reported.update([pipe.recv()])
                except EOFError:
                    actors.pop(pipe).join()
            if victim and buf.stop > STEPS // 2:
                victim.pop().kill()
                progress.print(f"Killed an actor with SIGKILL near step {buf.stop:,}, and started another.")
                start(3)
            progress.update(bar, completed=buf.stop)
    print(f"The learner drew {batches:,} batches of 256 meanwhile, and every row obeyed CartPole's physics.")
    return reported


def tell_history(buf: ReplayBuffer) -> bool:
    """Print what each actor did. Returns whether the history accounts for every step, expired or not."""
    history = buf.episodes(history=True)
    steps = history["length"].sum()
    print(
        f"The history has {len(history['length']):,} episodes, with {steps:,} of the {buf.stop:,} steps ever written:"
    )
    for stream in np.unique(history["stream"]):
        own = {name: column[history["stream"] == stream] for name, column in history.items()}
        print(
            f"  the actor labelled seed={own['seed'][0]:.0f} played {len(own['length']):,} episodes up to step "
            f"{own['last_id'][-1]:,}, with a mean return of {own['return'].mean():.1f}"
        )
    return bool(steps == buf.stop)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="mmreplay-demo-") as path:
        reported = play(path)
        with ReplayBuffer(path, mode="r") as buf:
            print(
                f"Reopened: ids {buf.start:,} to {buf.stop - 1:,} are live, and {buf.verify():,} match their checksums."
            )
            steps, due = buf.get(buf.ids), [i for i in reported if i >= buf.start]
            found = sum(
                i < buf.stop and digest({name: steps[name][i - buf.start] for name in FIELDS}) == reported[i]
                for i in due
            )
            print(f"Of the {len(due):,} steps that the actors reported since then, {found:,} are there, bit for bit.")
            ends, counts = np.unique(buf.episodes()["end"], return_counts=True)
            print("Episodes:", ", ".join(f"{count:,} {end}" for end, count in zip(ends, counts, strict=True)))
            has_all_steps = tell_history(buf)
            began = time.perf_counter()
            for _ in range(2000):
                buf.sample(256)
            print(f"sample(256) takes {(time.perf_counter() - began) / 2000 * 1e6:.0f} µs through the mapped chunks.")
        group = zarr.open_group(path, mode="r")
        same = all(
            np.array_equal(group[name][group.attrs["start"] : group.attrs["stop"]], steps[name]) for name in FIELDS
        )
        print(f"Plain zarr reads {'the same' if same else 'OTHER'} values.")
    sys.exit(0 if same and has_all_steps and due and found == len(due) else "The demo found a difference.")


if __name__ == "__main__":
    main()
