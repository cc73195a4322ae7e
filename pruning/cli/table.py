"""`unitprune table`."""

import argparse
import pathlib
from typing import Any

from unitprune.utils import files


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Tabulate comparisons: mean accuracy, its spread, and paired differences."
    parser = commands.add_parser("table", help=summary, description=summary)
    parser.add_argument(
        "folders",
        nargs="+",
        type=pathlib.Path,
        metavar="DIR",
        help="Results of compare. Like runs are averaged.",
    )
    parser.add_argument(
        "--output",
        type=pathlib.Path,
        help="A .csv, .md or .tex file. Default: print Markdown.",
    )
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument(
        "--baseline",
        metavar="METHOD",
        help="Add each row's paired difference from this scorer, or from `unpruned`.",
    )
    shown.add_argument(
        "--correlations",
        action="store_true",
        help="Tabulate the scorers' rank correlations with the oracle instead.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    from unitprune.reports import compare_table, grouping, paper_tables, records

    suffix = args.output.suffix.lower() if args.output else ".md"
    if suffix not in paper_tables.SUFFIXES:
        raise ValueError(
            f"--output must be a .csv, .md or .tex file, not {args.output}."
        )
    name = compare_table.CORRELATIONS_FILE if args.correlations else compare_table.FILE
    paths = records.find(args.folders, name)
    if args.correlations:
        table = paper_tables.correlations(grouping.read_correlations(paths))
    else:
        table = paper_tables.accuracies(grouping.read_comparisons(paths), args.baseline)
    if args.output is None:
        return table.text(suffix)
    own = (compare_table.FILE, compare_table.CORRELATIONS_FILE)
    beside = [path.with_name(each) for path in paths for each in own]
    files.require_apart({"--output": args.output}, [*paths, *beside])
    args.output.parent.mkdir(parents=True, exist_ok=True)
    files.write(args.output, table.text(suffix))
    return f"{table.text('.md')}\nTable: {args.output}"
