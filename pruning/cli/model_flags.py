"""The flags that several commands share: a model, its data and an output."""

import argparse
import pathlib
from typing import Any

from unitprune.cli import startup


def add(parser: argparse.ArgumentParser, output: str | None, needs_data: bool) -> None:
    """Adds the flags. `output` is the help of `--output`, if the command has one."""
    parser.add_argument("model", help="A .keras or .h5 file, or a run folder.")
    if output:
        parser.add_argument("--output", required=True, type=pathlib.Path, help=output)
        parser.add_argument(
            "--overwrite", action="store_true", help="Replace files that exist."
        )
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=needs_data,
        help="A .npy or .npz file, a folder of photos, or a dataset such as cifar10.",
    )
    group.add_argument(
        "--scaling",
        help="For photos: symmetric (-1 to 1), unit (0 to 1), raw, imagenet or vgg.",
    )
    group.add_argument("--image_size", type=int, help="If the model leaves it open.")
    group.add_argument("--data_dir", help="Where a named dataset is.")
    if output:
        group.add_argument(
            "--validation_data",
            help="A .npz file, a folder of class folders, or a dataset.",
        )
        group.add_argument(
            "--metric", help="A Keras metric. Default: accuracy, or the squared error."
        )


def validation(args: argparse.Namespace, reader: Any) -> dict[str, Any]:
    """The arguments `validation_data` and `metric`."""
    data = args.validation_data and reader.validation(args.validation_data)
    return {"validation_data": data, "metric": args.metric}


def open_reader(args: argparse.Namespace, **options: Any) -> Any:
    """Loads the model, and returns the `Reader` of its data."""
    startup.start_tensorflow(args.imports)
    from unitprune.data import inputs
    from unitprune.data.sources import SOURCES
    from unitprune.models import model_load

    stored = model_load.Stored.find(args.model)
    settings = {"scaling": args.scaling, "data_dir": args.data_dir}
    if stored.record:
        trained = stored.record.dataset
        pairs = [("--scaling", args.scaling, trained.scaling)]
        if args.data in SOURCES:
            pairs.append(("--data", args.data, trained.name))
        for flag, given, own in pairs:
            if given not in (None, own):
                raise ValueError(
                    f"{args.model} was trained with {own!r}, which conflicts with "
                    f"{flag}={given}."
                )
        settings = {
            "scaling": trained.scaling,
            "data_dir": args.data_dir or trained.data_dir,
        }
    return inputs.Reader(
        stored.narrowest(), image_size=args.image_size, **settings, **options
    )
