"""`unitprune export`."""

import argparse
import os
from typing import Any

from unitprune.cli import model_flags, startup
from unitprune.utils import files

_FOR_DEVICES = ("integer_io", "activation_bits", "batch_size", "memory", "c_array")


def add_commands(commands: Any) -> None:
    """Adds the command to the parser."""
    summary = "Write a model as LiteRT, ONNX or SavedModel, and check its outputs."
    parser = commands.add_parser("export", help=summary, description=summary)
    model_flags.add(
        parser, "A .tflite file, an .onnx file, or a folder.", needs_data=False
    )
    parser.add_argument(
        "--format",
        choices=("litert", "onnx", "saved_model"),
        help="If the name of --output does not tell.",
    )
    parser.add_argument(
        "--int8", action="store_true", help="8-bit LiteRT, calibrated on --data."
    )
    parser.add_argument(
        "--integer_io",
        action="store_true",
        help="With --int8: integer inputs and outputs.",
    )
    parser.add_argument(
        "--activation_bits", type=int, choices=(8, 16), default=8, help="With --int8."
    )
    parser.add_argument("--batch_size", type=int, help="The only one that it takes.")
    model_flags.add_memory(parser)
    parser.add_argument(
        "--c_array", type=model_flags.path, help="A .c, .cc or .h file to write too."
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> object:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    paths = {"--output": args.output}
    if args.c_array:
        paths["--c_array"] = args.c_array
    files.require_apart(paths, model_flags.named_inputs(args))
    startup.choose_tensorflow()
    reader = model_flags.open_reader(args, paths)
    from unitprune import exporting

    data = args.data and reader.examples(args.data)
    validation = model_flags.validation(args, reader)
    with startup.quietly():
        return exporting.export(
            reader.model,
            args.output,
            args.format,
            data,
            args.int8,
            args.overwrite,
            outputs=model_flags.outputs(args),
            check_scaling=not args.nocheck_scaling,
            **{name: getattr(args, name) for name in _FOR_DEVICES},
            **validation,
        )
