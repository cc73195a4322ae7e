"""`unitprune prune`."""

import argparse
import pathlib
from typing import Any

from unitprune import files
from unitprune.cli import model_flags

_BUDGETS = {
    "keep_macs": "The share of the multiply-accumulates that remains, such as 0.5.",
    "keep_params": "The share of the parameters that remains.",
    "keep_units": "The share of the units that remains.",
    "max_drop": "The most that the metric on --validation_data may lose.",
}
_OPTIONS = {
    "scorer": (str, "Orders the units. Default: reconstruction."),
    "repair": (str, "refit (the default), mean or none."),
    "allocation": (str, "measured (the default), uniform or global."),
    "round_to": (int, "Widths are multiples of this. Default: 8, or less below 128."),
    "metric": (str, "A Keras metric. Default: accuracy, or the squared error."),
    "outputs": (str, "logits, softmax, sigmoid or regression, if guessed wrongly."),
    "max_examples": (int, "The size of the sample drawn from --data."),
}


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Shrink a trained model to a budget, with no labels and no training."
    parser = commands.add_parser("prune", help=summary, description=summary)
    model_flags.add(parser, "The .keras file to write.", needs_data=True)
    budget = parser.add_argument_group("budget").add_mutually_exclusive_group(
        required=True
    )
    for name, text in _BUDGETS.items():
        budget.add_argument(f"--{name}", type=float, help=text)
    for name, (kind, text) in _OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind, help=text)
    parser.add_argument(
        "--seed", type=int, default=8, help="For the sample. Default: 8."
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        help="Layers to spare: a,b. Repeatable.",
    )
    parser.add_argument(
        "--validation_data",
        help="A .npz file, a folder of class folders, or a dataset.",
    )
    parser.add_argument(
        "--nocheck_scaling",
        action="store_true",
        help="Accept data that seems wrongly scaled.",
    )
    parser.add_argument(
        "--allow_inexact",
        action="store_true",
        help="Also prune units that a layer norm or the like mixes.",
    )
    parser.add_argument("--report", type=pathlib.Path, help="An .html file to write.")
    parser.add_argument(
        "--plan", type=pathlib.Path, help="A .json file for the kept units."
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> str:
    if args.output.suffix != ".keras":
        raise ValueError(f"--output must end in .keras, got {args.output}.")
    paths = [path for path in (args.output, args.report, args.plan) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--output, --report and --plan must be different files.")
    for path in paths:
        files.require_free(path, args.overwrite)
    reader = model_flags.open_reader(args, count=args.max_examples, seed=args.seed)
    from unitprune import oneshot
    from unitprune.models import model_files

    given = {name: getattr(args, name) for name in (*_BUDGETS, *_OPTIONS)}
    result = oneshot.prune(
        reader.model,
        reader.examples(args.data),
        exclude=[name.strip() for each in args.exclude for name in each.split(",")],
        validation_data=args.validation_data
        and reader.validation(args.validation_data),
        check_scaling=not args.nocheck_scaling,
        allow_inexact=args.allow_inexact,
        seed=args.seed,
        **{name: value for name, value in given.items() if value is not None},
    )
    model_files.save_model(result.model, args.output)
    if args.plan:
        result.plan.save(args.plan)
    if args.report:
        result.report.save(args.report)
    return f"\n{result.report}\n\nWrote {', '.join(map(str, paths))}."
