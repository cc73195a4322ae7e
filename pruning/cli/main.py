"""The `unitprune` command. Nothing slow is imported until a command runs."""

import argparse
import logging
import sys

from absl import app
from absl import logging as absl_logging
from absl.flags import argparse_flags

from unitprune.cli import (
    demo,
    experiment,
    export,
    inspection,
    plot,
    prune,
    table,
    tradeoff,
)
from unitprune.utils import lazy_tensorflow

_INTERRUPTED = 130


def _parse(argv: list[str]) -> argparse.Namespace:
    # The libraries log what they do at the level INFO, which absl would show.
    absl_logging.set_verbosity(absl_logging.WARNING)
    parser = argparse_flags.ArgumentParser(
        prog="unitprune",
        description="Unit (structured) pruning for Keras 3.",
        epilog="`unitprune COMMAND --help` lists a command's flags.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (prune, tradeoff, inspection, export, experiment, plot, table, demo):
        module.add_commands(commands)
    for command in commands.choices.values():
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="A module or .py file with your layers or rules. Repeatable.",
        )
    return parser.parse_args(argv[1:] or ["--help"])


def _expected_errors() -> tuple[type[Exception], ...]:
    """Bad input, and what TensorFlow raises for damaged data or too little memory."""
    return (
        ValueError,
        OSError,
        *lazy_tensorflow.errors(
            "DataLossError", "NotFoundError", "ResourceExhaustedError"
        ),
    )


def _run(args: argparse.Namespace) -> int:
    logger = logging.getLogger("unitprune")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        print(args.run(args))
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to go on.", file=sys.stderr)
        return _INTERRUPTED
    except lazy_tensorflow.errors(
        "UnavailableError", "AbortedError", "CancelledError"
    ) as error:
        print(
            "unitprune: error: another worker has stopped or cannot be reached. Start "
            f"the same command again on all of them to go on. ({str(error)[-200:]})",
            file=sys.stderr,
        )
        return 1
    except _expected_errors() as error:
        if absl_logging.level_debug():
            raise
        # gin appends the chain of configurables that the error passed through.
        message = str(error).partition("\n  In call to configurable")[0]
        print(f"unitprune: error: {message}", file=sys.stderr)
        return 1
    return 0


def main() -> None:
    """Runs the command in `sys.argv`, and exits."""
    app.run(_run, flags_parser=_parse)


if __name__ == "__main__":
    main()
