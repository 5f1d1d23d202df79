"""Every row that is timed against another buffer, losses included."""

from pathlib import Path
from typing import Any

COLOURS = {"SB3": "#2563eb", "cpprb": "#d97706", "TorchRL": "#059669"}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [row for row in rows if row["peer"] in COLOURS and row["unit"] == "s"][::-1]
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
