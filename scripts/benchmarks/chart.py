"""Charts of the rows that are timed against other buffers, losses included."""

from pathlib import Path
from typing import Any

COLOURS = {"SB3": "#2563eb", "cpprb": "#d97706", "TorchRL": "#059669"}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [row for row in rows if row["peer"] in COLOURS and row["unit"] == "s"]
    rows = [row for row in rows if row["group"] not in ("sizes", "inputs") or row["size"] in (8, 32, 1024)][::-1]
    ratios = [row["theirs"] / row["ours"] for row in rows]
    axes = (figure := Figure((9, 0.9 + 0.27 * len(rows)), layout="constrained")).subplots()
    bars = axes.barh(range(len(rows)), [r - 1 for r in ratios], left=1, color=[COLOURS[row["peer"]] for row in rows])
    axes.bar_label(bars, [f"{ratio:.2g}" if ratio < 1 else f"{ratio:.1f}" for ratio in ratios], padding=3)
    axes.set_yticks(range(len(rows)), [row["measure"].replace("`", "") for row in rows])
    axes.set(xscale="log", xlabel="times as fast as the peer", xlim=(min(*ratios, 1) / 1.7, max(ratios) * 1.7))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.01)
    axes.legend(handles=[Patch(color=colour, label=name) for name, colour in COLOURS.items()], frameon=False)
    figure.savefig(path, dpi=100)


def draw_curves(rows: list[dict[str, Any]], path: Path) -> None:
    """A panel for each sweep, with the time of a call over its size."""
    from matplotlib.figure import Figure

    curves: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if row["curve"]:
            curves.setdefault(row["curve"], []).append(row)
    figure = Figure((11, 3.2 * -(-len(curves) // 3)), layout="constrained")
    for number, (curve, points) in enumerate(curves.items(), 1):
        axes, peer = figure.add_subplot(-(-len(curves) // 3), 3, number), points[0]["peer"]
        sizes = [point["size"] for point in points]
        lines = [
            ("ours", "mmreplay", "black", "o-"),
            ("twin", "without the kernel", "grey", "o--"),
            ("theirs", peer.replace("`", ""), COLOURS.get(peer, "#7c3aed"), "s-"),
        ]
        for key, label, colour, style in lines:
            axes.loglog(sizes, [1e6 * point[key] for point in points], style, color=colour, label=label, markersize=4)
        axes.set(title=curve.replace("`", ""), ylabel="µs a call")
        axes.set_xlabel("environments" if "vector" in curve else "batch size")
        axes.set_xticks(sizes, map(str, sizes))
        axes.tick_params("x", which="minor", bottom=False, labelbottom=False)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
