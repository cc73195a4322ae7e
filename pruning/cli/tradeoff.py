"""`unitprune tradeoff`."""

import argparse
from typing import Any

from unitprune.cli import model_flags, prune


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Show the agreement, the metric and the speed-up at several budgets."
    parser = commands.add_parser("tradeoff", help=summary, description=summary)
    model_flags.add(parser, output=None, needs_data=True, judges=True)
    parser.add_argument(
        "--keep_macs",
        type=lambda text: [float(share) for share in model_flags.listed(text)],
        help="The shares of the MACs to try: 0.7,0.5. Default: five from 0.8 to 0.2.",
    )
    prune.add_options(parser)
    parser.add_argument(
        "--report", type=model_flags.path, help="An .html file for the table and chart."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    paths = prune.paths_to_write(args)
    reader = model_flags.open_reader(
        args, paths, count=args.max_examples, seed=args.seed
    )
    from unitprune.oneshot import tradeoffs

    found = tradeoffs.tradeoff(
        reader.model,
        reader.examples(args.data),
        keep_macs=args.keep_macs,
        **model_flags.validation(args, reader),
        **prune.options(args),
    )
    if not args.report:
        return f"\n{found}"
    found.save(args.report)
    return f"\n{found}\n\nWrote {args.report}."
