"""`get_model`: a named model for a dataset, or a stored one."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import gin
import keras

from unitprune import data
from unitprune.data import sources
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.inputs.signature import graph_ends, has_graph
from unitprune.methods import masks
from unitprune.models import (
    applications,
    arch,
    model_defs,
    model_files,
    model_function,
    remote,
    resnet,
    run_folder,
)
from unitprune.utils import checks, files

_DATA_ADVICE = "Choose the dataset and the image size that the model is for."
_FUNCTION_ADVICE = (
    "A model function must take `input_shape`, and end with `n_classes` outputs."
)


@dataclasses.dataclass(frozen=True)
class Stored:
    """A stored model, not yet loaded.

    Attributes:
        path: Its model file, its SavedModel folder or its checkpoint.
        record: What its run folder says, if it is in one.
    """

    path: pathlib.Path
    record: run_folder.RunRecord | None

    @classmethod
    def find(cls, load_path: files.PathLike) -> "Stored":
        """Finds a finished run's last checkpoint, one checkpoint, or a saved model."""
        checks.paths(load_path=load_path)
        path = remote.local(load_path)
        if path.name == files.SAVED_MODEL:
            path = path.parent
        named_so = path.suffix.lower() in model_files.SUFFIXES and not path.is_dir()
        if (path / run_folder.RECORD).exists() or not (
            named_so or model_files.is_model(path)
        ):
            checkpoint = run_folder.find_checkpoint(path)
            return cls(checkpoint, run_folder.RunRecord.load(checkpoint.parent))
        if not path.exists():
            raise FileNotFoundError(f"There is no model file {path}. Check the path.")
        in_run = (
            path.name == run_folder.MODEL and (path.parent / run_folder.RECORD).exists()
        )
        return cls(path, run_folder.RunRecord.load(path.parent) if in_run else None)

    @property
    def is_file(self) -> bool:
        """Whether it is a saved model, and no checkpoint."""
        return self.record is None or self.path.name == run_folder.MODEL

    def added_biases(self) -> tuple[str, ...]:
        """The layers that earlier pruning has given a bias, as far as is recorded."""
        if self.is_file:
            return ()
        return Plan.from_json(run_folder.read_value(self.path, "plan")).added_biases

    def own_files(self) -> list[pathlib.Path]:
        """The files that it is read from, with those of a run that it belongs to."""
        if self.record is not None:
            return run_folder.own_files(self.path.parent)
        return [self.path, *self.path.rglob("*")]

    def as_saved(self) -> keras.Model:
        """A file's model with the loss and metrics it has there, or `narrowest`."""
        if self.record is not None:
            return self.narrowest()
        return model_files.load_file(self.path, compile=True)

    def narrowest(self) -> keras.Model:
        """The model, uncompiled, and without the units that its masks hold at zero."""
        model = self.load()
        if self.record is None or not masks.masks(model):
            return model
        network = tracer.trace_at(model, [self.record.dataset.image_shape])
        structure = discovery.find_groups(network)
        return shrink.shrink(structure, Edits(masks.current(structure))).model

    def load(self) -> keras.Model:
        """The model, uncompiled. From a checkpoint it comes with its masks."""
        load = model_files.load_file if self.is_file else run_folder.load_checkpoint
        return load(self.path)


@gin.configurable(denylist=["dataset_info"])
def get_model(
    model_arch_name: str | model_function.ModelFunction | None = None,
    dataset_name: sources.Dataset | None = None,
    load_path: files.PathLike | None = None,
    vgg16_weights: str | None = None,
    dataset_info: data.DatasetInfo | None = None,
    prepare_for_pruning: bool = False,
) -> keras.Model:
    """Builds a model for a dataset, or loads one.

    Args:
        model_arch_name: A key of `model_defs.ARCHS`, plain_20, resnet_20,
            resnet_56, or a class of `keras.applications`. Or a function of
            `input_shape` and `n_classes` that returns a model. None means the
            `model_arch` of `generic_convnet`.
        dataset_name: Gives the image size and the number of classes. None means
            a stored model's own, or else cifar10.
        load_path: A run folder, one checkpoint in it, or a .keras file.
        vgg16_weights: "imagenet" or a file, for `vgg_16` at size 224.
        dataset_info: An open dataset's `info`, in place of `dataset_name`.
        prepare_for_pruning: Has no effect, since any model can be pruned. The gin
            files of google-research/deadunits bind it.
    """
    if load_path is not None:
        if vgg16_weights is not None:
            raise ValueError(
                "Both a stored model and `get_model.vgg16_weights` are given. Set "
                "the one that you do not want to None."
            )
        return _load(
            Stored.find(load_path), model_arch_name, dataset_name, dataset_info
        )
    shape, classes = _task(dataset_name or "cifar10", dataset_info)
    if vgg16_weights is not None and (model_arch_name, shape) != (
        "vgg_16",
        (224, 224, 3),
    ):
        raise ValueError(
            f"`get_model.vgg16_weights` is for 'vgg_16' on images of size 224, not for "
            f"{model_arch_name!r} on {shape}. Set it to None."
        )
    model = _build(model_arch_name, shape, classes)
    if vgg16_weights is not None:
        applications.copy_vgg16(model, vgg16_weights)
    advice = _FUNCTION_ADVICE if callable(model_arch_name) else _DATA_ADVICE
    return _fitting(model, shape, classes, advice)


def _task(dataset: Any, info: data.DatasetInfo | None) -> tuple[tuple[int, ...], int]:
    """A dataset's image shape and number of classes."""
    if info is None:
        source, bound = (
            sources.find_source(dataset),
            gin.get_bindings(data.get_datasets),
        )
        if source.classes is not None:
            size = bound.get("image_size") or source.size
            channels = bound.get("channels") or source.channels
            return (size, size, channels), source.classes
        info = data.get_datasets(dataset).info
    return info.image_shape, len(info.class_names)


def _build(name: Any, shape: Sequence[int], classes: int) -> keras.Model:
    if callable(name):
        model = _plain(model_function.build(name, shape, classes), shape)
        model_function.require_loadable(model)
        return model
    bound = {**arch.bound_arguments(), "input_shape": shape}
    if name is None:
        bound["model_arch"] = arch.with_output(bound.get("model_arch"), classes)
        return arch.generic_convnet(**bound)
    known = [*model_defs.ARCHS, *resnet.RESNETS, *applications.APPLICATIONS]
    checks.choice("model", name, known)
    if name in resnet.RESNETS:
        return resnet.cifar_resnet(name, shape, classes)
    if name in applications.APPLICATIONS:
        return applications.application(name, shape, classes)
    bound["model_arch"] = arch.with_output(model_defs.ARCHS[name], classes)
    return arch.generic_convnet(**{**bound, "name": name})


def _plain(model: keras.Model, shape: Sequence[int]) -> keras.Model:
    """A run stores and trains a plain, uncompiled model, so any other is copied."""
    if has_graph(model) and not model.compiled:
        return model
    return shrink.copy(
        discovery.find_groups(tracer.trace_at(model, [tuple(shape)]))
    ).model


def _load(
    stored: Stored, name: Any, dataset: Any, info: data.DatasetInfo | None
) -> keras.Model:
    record = stored.record
    if record and not callable(name) and name not in (None, record.model_name):
        raise ValueError(
            f"{stored.path} holds a {record.model_name!r}, but `get_model."
            f"model_arch_name` is {name!r}. Set it to None: a stored model needs no "
            "name."
        )
    if record and info is None:
        if sources.name_of(dataset) not in (None, record.dataset.name):
            raise ValueError(
                f"{stored.path} was trained on {record.dataset.name!r}, but "
                f"`dataset_name` is {dataset!r}. Leave it out to use the run's own."
            )
        return stored.load()
    model = stored.load()
    if info is None and dataset is None:
        return model
    shape, classes = _task(dataset, info)
    return _fitting(_plain(model, shape), shape, classes, _DATA_ADVICE)


def _fitting(
    model: keras.Model, shape: Sequence[int], classes: int, advice: str
) -> keras.Model:
    """Refuses a model that is not a classifier of these images."""
    inputs, outputs = (
        [x.shape[1:] for x in keras.tree.flatten(side)] for side in graph_ends(model)
    )
    takes = [len(x) for x in inputs] == [len(shape)] and all(
        wanted in (None, size) for wanted, size in zip(inputs[0], shape, strict=True)
    )
    if not takes or outputs not in ([(classes,)], [(1,)] if classes == 2 else None):
        raise ValueError(
            f"Model {model.name!r} maps {inputs} to {outputs}, but the dataset has "
            f"images of shape {tuple(shape)} and {classes} classes. {advice}"
        )
    return model
