"""Reads a run folder: what it says of itself, and the model in a checkpoint.

Nothing here runs code from the folder. Its `config.gin` is for people, and is
never parsed.
"""

import contextlib
import dataclasses
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from unitprune.data import DatasetInfo
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.methods import masks
from unitprune.models import model_files
from unitprune.utils import files, storage
from unitprune.utils.lazy_tensorflow import tf

RECORD = "run.json"
INITIAL = "initial.keras"
MODEL = "model.keras"
PLAN = "plan.json"
RESULTS = "results.json"


@dataclasses.dataclass
class RunRecord(storage.Record):
    """The content of `run.json`.

    Attributes:
        command: The experiment that owns the folder.
        model_name: The model's name, which for a named model is its arch.
        dataset: The data, with its scaling and class names.
        settings: All that the weights depend on. A resumed run must repeat it.
    """

    FILE_NAME = RECORD
    command: str
    model_name: str
    dataset: DatasetInfo
    settings: Mapping[str, Any]

    @classmethod
    def load(cls, folder: pathlib.Path) -> "RunRecord":
        """Reads the record of what must be a run folder."""
        if record := cls.find(folder):
            return record
        raise FileNotFoundError(
            f"{folder} has no {RECORD}, so it is not a run folder. Give a folder "
            "that `unitprune train` wrote, or a .keras file."
        )


def identity(folder: pathlib.Path) -> str:
    """The digest that ties a folder's checkpoints to its architecture and settings."""
    with (
        model_files.loading(folder / INITIAL),
        zipfile.ZipFile(folder / INITIAL) as archive,
    ):
        architecture = archive.read("config.json")
    return files.digest([architecture, RunRecord.load(folder).settings])


def newest_checkpoint(folder: pathlib.Path) -> pathlib.Path | None:
    """The last checkpoint that was saved whole, or None."""
    state = tf.train.get_checkpoint_state(str(folder))
    return state and folder / pathlib.Path(state.model_checkpoint_path).name


def find_checkpoint(path: pathlib.Path) -> pathlib.Path:
    """The checkpoint that a path means: a finished run's last, or the one named."""
    if path.is_dir():
        found = newest_checkpoint(path)
        if found is not None and not is_final(found):
            raise ValueError(
                f"The run in {path} has not finished. Run its command again to finish "
                f"it, or name a checkpoint, such as {found}, to use it as it is."
            )
    else:
        is_part = path.suffix.startswith((".index", ".data"))
        prefix = path.with_suffix("") if is_part else path
        found = prefix if pathlib.Path(f"{prefix}.index").is_file() else None
    if found is None:
        final = f", such as {path / MODEL}" if (path / MODEL).is_file() else ""
        raise FileNotFoundError(
            f"No checkpoint at {path}. Give a run folder that has one, a checkpoint "
            f"such as RUN/ckpt-10, or a .keras file{final}."
        )
    return found


def is_final(checkpoint: pathlib.Path) -> bool:
    """Whether the run ended there. One that was lengthened keeps its older results."""
    results = checkpoint.parent / RESULTS
    if not results.is_file() or not (checkpoint.parent / MODEL).is_file():
        return False
    steps = files.from_json(results.read_bytes(), None, ["steps"], results)["steps"]
    # An optimizer's first variable counts its steps.
    return bool(read_value(checkpoint, "optimizer/0") == steps)


def own_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files that make up a run."""
    names = (RECORD, INITIAL, MODEL, PLAN, RESULTS, "checkpoint", "config.gin")
    return [*(folder / name for name in names), *folder.glob("ckpt-*")]


@contextlib.contextmanager
def _reading(checkpoint: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (
        tf.errors.OpError,
        AssertionError,
        IndexError,
        RuntimeError,
        ValueError,
    ) as error:
        cause = str(getattr(error, "message", error)).strip().splitlines()[0]
        raise ValueError(
            f"Checkpoint {checkpoint} is missing, damaged, or does not match its "
            f"folder's model: {cause} Restore its files, or name an earlier checkpoint."
        ) from error


def read_value(checkpoint: pathlib.Path, name: str) -> Any:
    """One of the values that a checkpoint holds beside the model and optimizer."""
    with _reading(checkpoint):
        return tf.train.load_variable(
            str(checkpoint), f"{name}/.ATTRIBUTES/VARIABLE_VALUE"
        )


def restore(
    checkpoint: pathlib.Path,
    model: keras.Model,
    optimizer: keras.Optimizer | None = None,
) -> Plan:
    """Loads all of a checkpoint's weights, and returns its plan."""
    if read_value(checkpoint, "identity").decode() != identity(checkpoint.parent):
        raise ValueError(
            f"Checkpoint {checkpoint} does not match the {INITIAL} and {RECORD} "
            "beside it: it comes from another run, or they were edited. Keep a "
            "checkpoint in the folder that it was saved in."
        )
    with _reading(checkpoint):
        status = tf.train.Checkpoint(**variable_lists(model, optimizer)).read(
            str(checkpoint)
        )
        status.expect_partial().assert_existing_objects_matched()
    return Plan.from_json(read_value(checkpoint, "plan"), f"The plan in {checkpoint}")


def variable_lists(
    model: keras.Model, optimizer: keras.Optimizer | None
) -> dict[str, list[Any]]:
    """What a checkpoint tracks.

    Given the objects themselves, `tf.train.Checkpoint` would silently leave out
    dropout's seeds, and layers that are held in lists.
    """
    owners = {"model": model, "optimizer": optimizer}
    return {
        name: [variable.value for variable in owner.variables]
        for name, owner in owners.items()
        if owner is not None
    }


def load_checkpoint(checkpoint: pathlib.Path) -> keras.Model:
    """Rebuilds a checkpoint's model at its full width, with its masks."""
    folder = checkpoint.parent
    record, model = RunRecord.load(folder), model_files.load_file(folder / INITIAL)
    plan = restore(checkpoint, model)
    if plan.keep:
        structure = discovery.find_groups(
            tracer.trace_at(model, [record.dataset.image_shape])
        )
        masks.apply(structure, planning.keep_of(structure, plan))
    return model
