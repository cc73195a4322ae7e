"""`unitprune demo`."""

import argparse
from typing import Any

from unitprune.cli import startup


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Train, sweep, prune and shrink a small model, with no download."
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--outdir",
        default="unitprune-demo",
        help="Folder for the results. Default: unitprune-demo.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    startup.start_tensorflow(args.imports)
    from unitprune.experiments import demo

    return f"\n{demo.run_demo(args.outdir)}"
