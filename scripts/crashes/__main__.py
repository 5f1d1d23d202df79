import argparse
import tempfile
import time
from pathlib import Path

from . import faults, fuzz, mutants, soak

# Each part, and how many faults, cases or laps it has at a budget of 1.
PARTS = {
    "kills": (faults.kills, 1000),
    "simulated-cuts": (faults.simulated_cuts, 1000),
    "real-cuts": (faults.real_cuts, 20),
    "mutants": (mutants.run, 1000),
    "fuzz": (fuzz.run, 3000),
    "soak": (soak.run, 100),
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/campaign", description="Try to make mmreplay lose or garble a step.")
    parser.add_argument("parts", nargs="*", help=f"by default all of: {' '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=1, help="a factor on the size of each part")
    parser.add_argument("--dir", help="a folder on the disk to use")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    for name in options.parts or PARTS:
        (part, count), began = PARTS[name], time.monotonic()
        with tempfile.TemporaryDirectory(prefix="campaign-", dir=options.dir) as folder:
            summary = part(Path(folder).resolve(), options.seed, max(4, round(count * options.budget)))
        print(f"{name} ({time.monotonic() - began:.0f} s): {summary}", flush=True)


if __name__ == "__main__":
    main()
