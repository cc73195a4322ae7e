"""`unitprune prune`."""

import argparse
import pathlib
from typing import Any

from unitprune.cli import model_flags
from unitprune.utils import checks, files

_BUDGETS = {
    "keep_macs": "The share of the multiply-accumulates that remains, such as 0.5.",
    "keep_params": "The share of the parameters that remains.",
    "keep_units": "The share of the units that remains.",
    "max_drop": "The most that the metric on --validation_data may lose.",
    "speedup": "How many times as fast the result must run here, such as 1.5.",
}
_BYTES = {
    "max_flash": "The size of the int8 .tflite file, such as 60000 or 64KB.",
    "max_ram": "The size of its arena in TensorFlow Lite Micro.",
}
_OPTIONS: dict[str, tuple[Any, str]] = {
    "batch_size": (int, "The batch that time is measured at. Default: 32."),
    "runtime": (str, "Where: keras (the default), litert or litert_int8."),
    "edits": (model_flags.listed, "Any of width,rank,depth. Default: all three."),
    "scorer": (str, "Orders the units. Default: reconstruction."),
    "repair": (str, "refit (the default), mean or none."),
    "allocation": (str, "measured (the default), uniform or global."),
    "round_to": (int, "Widths are multiples of this. Default: 8, or less below 128."),
    "max_examples": (int, "The size of the sample drawn from --data."),
}
_SUFFIXES = {
    "--output": (".keras",),
    "--report": (".html", ".htm"),
    "--plan": (".json",),
}


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Shrink a trained model to a budget, with no labels and no training."
    parser = commands.add_parser("prune", help=summary, description=summary)
    model_flags.add(parser, "The .keras file to write.", needs_data=True)
    budgets = parser.add_argument_group(
        "budgets: one of the first five, and any others"
    )
    exclusive = budgets.add_mutually_exclusive_group()
    for name, text in _BUDGETS.items():
        exclusive.add_argument(f"--{name}", type=float, help=text)
    for name, text in _BYTES.items():
        budgets.add_argument(f"--{name}", metavar="BYTES", help=text)
    budgets.add_argument(
        "--max_width",
        type=_widths,
        metavar="LAYER=N,...",
        help="The most units that some layers keep.",
    )
    model_flags.add_memory(parser)
    add_options(parser)
    parser.add_argument(
        "--finetune_epochs",
        type=int,
        default=0,
        help="Then distil from the full model for so many passes over all of --data.",
    )
    parser.add_argument("--learning_rate", type=float, help="For that. Default: 3e-4.")
    parser.add_argument(
        "--mixed_precision", action="store_true", help="For that: use bfloat16."
    )
    parser.add_argument(
        "--report", type=model_flags.path, help="An .html file to write."
    )
    parser.add_argument(
        "--plan", type=model_flags.path, help="A .json file for the edits."
    )
    parser.set_defaults(run=_run)


def _widths(text: str) -> dict[str, int]:
    pairs = [each.rpartition("=") for each in model_flags.listed(text)]
    if not all(name and width.strip().isdecimal() for name, _, width in pairs):
        raise argparse.ArgumentTypeError(f"expected conv_1=8,conv_2=16, got {text!r}")
    return {name.strip(): int(width) for name, _, width in pairs}


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how to prune."""
    for name, (kind, text) in _OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind, help=text)
    parser.add_argument(
        "--seed", type=int, default=8, help="For the sample. Default: 8."
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        help="Layers that are not edited: a,b. Repeatable.",
    )
    parser.add_argument(
        "--allow_inexact",
        action="store_true",
        default=None,
        help="Prune units that a layer norm or the like mixes. Default: if need be.",
    )
    parser.add_argument(
        "--noallow_inexact", dest="allow_inexact", action="store_false", help="Never."
    )


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `prune()` for those flags."""
    given = {name: getattr(args, name) for name in (*_OPTIONS, "seed", "allow_inexact")}
    return {
        "exclude": [name for each in args.exclude for name in model_flags.listed(each)],
        "check_scaling": not args.nocheck_scaling,
        "outputs": model_flags.outputs(args),
        **{name: value for name, value in given.items() if value is not None},
    }


def paths_to_write(args: argparse.Namespace) -> dict[str, pathlib.Path]:
    """The outputs by their flags, checked."""
    paths = {
        flag: path for flag in _SUFFIXES if (path := getattr(args, flag[2:], None))
    }
    files.require_apart(paths, model_flags.named_inputs(args))
    for flag, path in paths.items():
        if path.is_file() and path.suffix.lower() not in _SUFFIXES[flag]:
            raise FileExistsError(
                f"{path} exists, and is not the {_SUFFIXES[flag][0]} file that {flag} "
                "writes. Choose another name."
            )
        files.require_free(path, args.overwrite)
    return paths


def _run(args: argparse.Namespace) -> str:
    if args.output.suffix != ".keras":
        raise ValueError(f"--output must end in .keras, got {args.output}.")
    budgets = {name: getattr(args, name) for name in (*_BUDGETS, *_BYTES, "max_width")}
    if all(value is None for value in budgets.values()):
        raise ValueError(f"Give a budget: {', '.join(f'--{x}' for x in budgets)}.")
    for name in _BYTES:
        if budgets[name] is not None:
            budgets[name] = checks.byte_count(f"--{name}", budgets[name])
    paths = paths_to_write(args)
    checks.integers(0, finetune_epochs=args.finetune_epochs)
    checks.non_negative(learning_rate=args.learning_rate or 0)
    reader = model_flags.open_reader(
        args, paths, count=args.max_examples, seed=args.seed
    )
    from unitprune.models import model_files
    from unitprune.oneshot import call

    shared = model_flags.validation(args, reader)
    training = reader.training(args.data) if args.finetune_epochs else None
    result = call.prune(
        reader.model,
        reader.examples(args.data),
        memory=args.memory,
        **budgets,
        **shared,
        **options(args),
    )
    if training is not None:
        from unitprune.finetuning import finetune

        if args.learning_rate is not None:
            shared["learning_rate"] = args.learning_rate
        result = finetune(
            result,
            training,
            epochs=args.finetune_epochs,
            mixed_precision=args.mixed_precision,
            seed=args.seed,
            **shared,
        )
    model_files.save_model(result.model, args.output)
    if args.plan:
        result.plan.save(args.plan)
    if args.report:
        result.report.save(args.report)
    return f"\n{result.report}\n\nWrote {', '.join(map(str, paths.values()))}."
