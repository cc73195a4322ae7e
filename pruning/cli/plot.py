"""`unitprune plot`."""

import argparse
import pathlib
from typing import Any


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Plot loss and accuracy against the fraction pruned."
    parser = commands.add_parser("plot", help=summary, description=summary)
    parser.add_argument(
        "folders",
        nargs="+",
        type=pathlib.Path,
        metavar="DIR",
        help="Results of eval_layer or compare. Several are averaged.",
    )
    parser.add_argument(
        "--output",
        type=pathlib.Path,
        help="A .png or .pdf file. Default: sweep.png or compare.png in the first DIR.",
    )
    parser.add_argument(
        "--split",
        choices=("test", "train"),
        default="test",
        help="The subset whose figures are drawn. Default: test.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    from unitprune.reports import compare_table, plots, records, sweep_table

    paths = records.find(args.folders, sweep_table.FILE, compare_table.FILE)
    comparisons = [path for path in paths if path.name.lower().startswith("compare")]
    if comparisons and (len(comparisons) < len(paths) or args.split != "test"):
        raise ValueError(
            f"{comparisons[0]} is a comparison, which has only test figures and cannot "
            "share a plot with sweeps. Plot its folder alone, without --split."
        )
    first, name = args.folders[0], "compare.png" if comparisons else "sweep.png"
    output = args.output or (first.parent if first.is_file() else first) / name
    if comparisons:
        plots.plot_comparisons(
            [records.read(compare_table.Row, p) for p in paths], output
        )
    else:
        plots.plot_sweeps(sweep_table.read(paths), output, args.split)
    return f"Plot: {output}"
