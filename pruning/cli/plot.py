"""`unitprune plot`."""

import argparse
import os
import pathlib
from typing import Any

from unitprune.utils import files

_KINDS = {"compare": "comparison", "amc": "search"}


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Plot the results of sweeps, comparisons or searches."
    parser = commands.add_parser("plot", help=summary, description=summary)
    parser.add_argument(
        "folders",
        nargs="+",
        type=pathlib.Path,
        metavar="DIR",
        help="Results of eval_layer or compare, or of amc. Like runs are averaged.",
    )
    parser.add_argument(
        "--output",
        type=pathlib.Path,
        help="A .png or .pdf file. Default: a .png file in the first DIR.",
    )
    parser.add_argument(
        "--split",
        choices=("test", "train"),
        default="test",
        help="The subset whose figures are drawn. Default: test.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    from unitprune.reports import (
        amc_table,
        compare_table,
        grouping,
        plots,
        records,
        sweep_table,
    )

    paths = records.find(
        args.folders, sweep_table.FILE, compare_table.FILE, amc_table.FILE
    )
    kinds = [
        next((k for k in _KINDS if path.name.lower().startswith(k)), "sweep")
        for path in paths
    ]
    for path, kind in zip(paths, kinds, strict=True):
        if kind in _KINDS and (len(set(kinds)) > 1 or args.split != "test"):
            raise ValueError(
                f"{path} is a {_KINDS[kind]}, which has one kind of figures and cannot "
                "share a plot with other results. Plot its folder alone, without "
                "--split."
            )
    first = args.folders[0]
    output = (
        args.output or (first.parent if first.is_file() else first) / f"{kinds[0]}.png"
    )
    if kinds[0] == "compare":
        plots.plot_comparisons(grouping.read_comparisons(paths), output)
    elif kinds[0] == "amc":
        _plot_searches(paths, output)
    else:
        plots.plot_sweeps(grouping.read_sweeps(paths), output, args.split)
    return f"Plot: {output}"


def _plot_searches(paths: list[pathlib.Path], output: pathlib.Path) -> None:
    from unitprune.reports import amc_plot, amc_table, records

    above = os.path.commonpath([path.parent.parent for path in paths])
    searches = {
        str(path.parent.relative_to(above)): records.read(amc_table.Row, path)
        for path in paths
    }
    steps = {_steps(path.with_name(amc_table.RECORD)) for path in paths}
    amc_plot.plot_searches(searches, steps.pop() if len(steps) == 1 else (), output)


def _steps(record: pathlib.Path) -> tuple[str, ...]:
    """The layers that a search has visited, if its record is there."""
    if not record.exists():
        return ()
    return tuple(files.from_json(record.read_bytes(), 1, ["layers"], record)["layers"])
