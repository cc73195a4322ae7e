"""`unitprune inspect`."""

import argparse
from typing import Any

from unitprune.cli import model_flags, startup


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Show a model's groups, MACs and parameters, and what is locked and why."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    model_flags.add(parser, None, needs_data=False)
    model_flags.add_memory(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> object:
    reader = model_flags.open_reader(args, count=8)
    from unitprune import analysis

    data = reader.examples(args.data) if args.data else reader.blank()
    found = analysis.analyze(reader.model, data)
    if not args.memory:
        return found
    from unitprune import exporting

    with startup.quietly():
        needs = exporting.memory_needs(reader.model, data)
    return f"{found}\n\nAs int8 on a microcontroller: {needs}"
