"""`unitprune plot`."""

import argparse
import pathlib
from typing import Any


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Plot sweeps: loss and accuracy against the fraction pruned."
    parser = commands.add_parser("plot", help=summary, description=summary)
    parser.add_argument(
        "folders",
        nargs="+",
        type=pathlib.Path,
        metavar="DIR",
        help="Results of eval_layer, or a folder of them. Several are averaged.",
    )
    parser.add_argument(
        "--output",
        type=pathlib.Path,
        help="A .png or .pdf file. Default: sweep.png in the first DIR.",
    )
    parser.add_argument(
        "--split",
        choices=("test", "train"),
        default="test",
        help="The subset whose figures are drawn. Default: test.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    from unitprune.reports import plots, sweep_table

    first = args.folders[0]
    output = args.output or (first.parent if first.is_file() else first) / "sweep.png"
    plots.plot_sweeps(sweep_table.read(args.folders), output, args.split)
    return f"Plot: {output}"
