"""The commands that draw: report and play."""

import argparse
import contextlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..analysis import play as playing
from ..analysis import report as reporting
from ..analysis.episodes import find_episode
from ..buffer import ReplayBuffer
from ..bulk.output import new_file
from ..errors import NotLiveError
from .arguments import STORE_HELP, UsageError, add_command, name_list, positive
from .printing import print_result


def report(args: Namespace) -> None:
    if Path(args.output).suffix.lower() in (".pdf", ".png", ".md", ".json"):
        raise UsageError(f"got the output {args.output}, expected an .html file")
    with contextlib.ExitStack() as stack:
        buffers = [stack.enter_context(ReplayBuffer(store, mode="r")) for store in args.store]
        file = stack.enter_context(new_file(args.output, [buf.path for buf in buffers], args.force))
        page = reporting.report(buffers[0]) if len(buffers) == 1 else reporting.compare(buffers)
        file.write_text(page, "utf-8")
    print_result(args, f"Wrote {args.output}", path=args.output)


def play(args: Namespace) -> None:
    if Path(args.output).suffix.lower() not in playing.SUFFIXES:
        raise UsageError(f"got the output {args.output}, expected an .mp4, .gif, .webp or .png file")
    with ReplayBuffer(args.store, mode="r") as buf, new_file(args.output, [buf.path], args.force) as file:
        episode = find_episode(buf, args.episode) if isinstance(args.episode, str) else args.episode
        wanted: list[str] = []
        for text in args.field:
            is_one_name = text in buf.schema  # a field's name may have a comma
            wanted += [text] if is_one_name else filter(None, name_list(text))
        try:
            count, fields = playing.play(buf, episode, file, wanted, args.fps)
        except NotLiveError as error:
            if not buf.num_writers:
                raise
            raise UsageError(f"{error}. If writers expire steps faster than they are drawn, play a snapshot") from None
    message = f"Wrote {args.output}: {count:,} frames of episode {episode}, showing {', '.join(fields)}"
    print_result(args, message, path=args.output, episode=episode, frames=count, fields=fields)


def _episode(text: str) -> int | str:
    if text in ("best", "worst", "last"):
        return text
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected an id, or best, worst or last") from None


def add_commands(subparsers: Any) -> None:
    add = add_command(
        subparsers,
        report,
        "write an HTML page with charts of a store's episodes and fields, or one that compares several stores",
        "runs/a -o run.html",
        "runs/a runs/b runs/c -o compared.html",
        positionals={},
        has_output=True,
    )
    add("store", nargs="+", metavar="STORE", help="the folder of the store to read, or those of the stores to compare")
    add("-o", "--output", default="report.html", help="the HTML file to write (default: report.html)")

    add = add_command(
        subparsers,
        play,
        "save one episode as a video or an animation",
        "runs/a --episode worst -o worst.gif",
        "runs/a --field obs/front,obs/wrist --fps 30 -o last.mp4",
        positionals={"store": STORE_HELP},
        has_output=True,
    )
    add("-o", "--output", default="episode.gif", help="the .mp4, .gif, .webp or .png to write (default: episode.gif)")
    add(
        "--episode",
        type=_episode,
        default="last",
        help="the episode to show: the id of one of its steps, best or worst by return, or last. Best, worst "
        "and last choose a complete episode if there is one (default: last)",
    )
    add(
        "--field",
        action="append",
        default=[],
        metavar="A,B",
        help="the fields to show side by side. A group stands for its cameras, and a field that is not an image is "
        "drawn as a chart (default: for an MP4, all cameras except those of the next observation; otherwise, or if "
        "there is none, one camera or observation)",
    )
    add(
        "--fps",
        type=positive(float),
        default=20,
        help="the frames per second; formats other than MP4 show at most 50 (default: 20)",
    )
