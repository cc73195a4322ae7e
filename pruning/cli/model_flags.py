"""The flags that several commands share: a model, its data and an output."""

import argparse
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

from unitprune.cli import startup
from unitprune.utils import files

_TFDS_RECORDS = ("dataset_info.json", "features.json")


def path(text: str) -> pathlib.Path:
    """A flag's path. The shell leaves the ~ in `--flag=~/name` as it is."""
    return pathlib.Path(text).expanduser()


def listed(text: str) -> list[str]:
    """A flag's values, with commas between."""
    return [each.strip() for each in text.split(",")]


def add(
    parser: argparse.ArgumentParser,
    output: str | None,
    needs_data: bool,
    judges: bool = False,
) -> None:
    """Adds the flags.

    Args:
        parser: The command's.
        output: The help of `--output`, if the command has one.
        needs_data: Whether `--data` is required.
        judges: Whether it takes validation data, as any command with an output does.
    """
    parser.add_argument(
        "model", help="A .keras or .h5 file, a Keras 2 SavedModel, or a run folder."
    )
    if output:
        parser.add_argument("--output", required=True, type=path, help=output)
        parser.add_argument(
            "--overwrite", action="store_true", help="Replace earlier outputs."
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
    group.add_argument(
        "--resize",
        choices=("stretch", "crop"),
        help="For photos. Default: as in the model's run, or else stretch, like Keras.",
    )
    group.add_argument("--image_size", type=int, help="If the model leaves it open.")
    group.add_argument("--data_dir", help="Where a named dataset is.")
    if output or judges:
        group.add_argument(
            "--validation_data",
            help="A .npz file, a folder of class folders, or a dataset.",
        )
        group.add_argument(
            "--metric", help="A Keras metric. Default: as the model was compiled."
        )
        group.add_argument(
            "--outputs", help="logits, softmax, binary_logits, sigmoid or regression."
        )
        group.add_argument(
            "--nocheck_scaling",
            action="store_true",
            help="Accept data that seems wrongly scaled.",
        )


def add_memory(parser: argparse.ArgumentParser) -> None:
    """Adds the flag that asks for a microcontroller's figures."""
    parser.add_argument(
        "--memory", action="store_true", help="Show the flash and RAM that it needs."
    )


def validation(args: argparse.Namespace, reader: Any) -> dict[str, Any]:
    """The arguments `validation_data` and `metric`."""
    data = args.validation_data and reader.validation(args.validation_data)
    return {"validation_data": data, "metric": args.metric}


def outputs(args: argparse.Namespace) -> str | list[str] | None:
    """The argument `outputs`: one kind for all, or several with commas between."""
    if args.outputs is None or "," not in args.outputs:
        return args.outputs
    return listed(args.outputs)


def named_inputs(args: argparse.Namespace) -> list[pathlib.Path]:
    """The paths that the flags name for reading."""
    names = (args.model, args.data, args.validation_data, *args.imports)
    return [path(name) for name in names if name]


def _data_files(args: argparse.Namespace) -> Iterator[pathlib.Path]:
    """The photos and dataset files in the folders that the flags name."""
    from unitprune.data import photos

    for name in filter(None, (args.data, args.validation_data, args.data_dir)):
        for each in path(name).rglob("*"):
            of_tfds = each.name in _TFDS_RECORDS or ".tfrecord" in each.name
            if of_tfds or photos.is_photo(each):
                yield each


def open_reader(
    args: argparse.Namespace, written: Mapping[str, pathlib.Path] = {}, **options: Any
) -> Any:
    """Loads the model, and returns the `Reader` of its data.

    Args:
        args: The flags.
        written: The command's outputs by flag. None may be a file that it reads.
        **options: For the `Reader`.
    """
    startup.start_keras(args.imports)
    from unitprune import backend
    from unitprune.data import inputs
    from unitprune.models import model_load

    stored = model_load.Stored.find(args.model)
    if not (stored.is_file or backend.is_tensorflow()):
        raise ValueError(
            f"{stored.path} is a checkpoint, which only TensorFlow reads. Give the "
            "run's model.keras, or set KERAS_BACKEND=tensorflow."
        )
    if any(each.exists() for each in written.values()):
        files.require_apart(written, [*stored.own_files(), *_data_files(args)])
    settings = {
        name: getattr(args, name)
        for name in ("scaling", "data_dir", "image_size", "resize")
    }
    if stored.record:
        settings.update(_from_run(args, stored.record.dataset))
    return inputs.Reader(stored.as_saved(), **settings, **options)


def _from_run(args: argparse.Namespace, trained: Any) -> dict[str, Any]:
    """The `Reader`'s settings that a run folder gives. Flags must agree with them."""
    from unitprune.data.sources import SOURCES

    pairs = [("--scaling", args.scaling, trained.scaling)]
    if args.data in SOURCES:
        pairs.append(("--data", args.data, trained.name))
    for flag, given, own in pairs:
        if given not in (None, own):
            raise ValueError(
                f"{args.model} was trained with {own!r}, which conflicts with "
                f"{flag}={given}."
            )
    return {
        "scaling": trained.scaling,
        "data_dir": args.data_dir or trained.data_dir,
        "image_size": args.image_size or trained.image_shape[0],
        "trained": trained,
    }
