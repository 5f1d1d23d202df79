import argparse
import importlib
import json
import os
import platform
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import offline

from mmreplay import kernel

from . import chart

GROUPS = ["core", "sizes", "inputs", "scale", "sampling", "pixels", "cameras", "sequences", "cold", "datasets"]
GROUPS += ["imports", "training", "analysis", "episodes", "in_step", "buckets", "sharded", "released"]
OPT_IN = ["beyond_ram"]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description="Measure mmreplay against its peers.")
    parser.add_argument("groups", nargs="*", help=f"by default {' '.join(GROUPS)}; on request {' '.join(OPT_IN)}")
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--chart", type=Path, help="also draw the ratios to other buffers in this file")
    parser.add_argument("--curves", type=Path, help="also draw the sweeps of the group sizes in this file")
    options = parser.parse_args()
    offline.enter()
    if unknown := set(options.groups) - {*GROUPS, *OPT_IN}:
        parser.error(f"unknown groups: {sorted(unknown)}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "stable-baselines3", "torchrl", "cpprb"))
    machine = f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}"
    print(f"{machine}, {packages}, {'with' if kernel.native else 'without'} the kernel\n")
    print("| measure | mmreplay | peer | peer's | result | target | met |\n|---|--:|---|--:|--:|--:|---|")
    rows = []
    for group in options.groups or GROUPS:
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.dir) as folder:
            for row in importlib.import_module(f"benchmarks.{group}").run(Path(folder).resolve()):
                print(row, flush=True)
                rows.append({"group": group, **asdict(row)})
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        chart.draw(rows, options.chart)
    if options.curves:
        chart.draw_curves(rows, options.curves)


if __name__ == "__main__":
    main()
