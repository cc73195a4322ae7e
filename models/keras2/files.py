"""Reads Keras 2's three kinds of file: HDF5, .keras and SavedModel.

Only a config and arrays are read. A SavedModel's graph is never loaded.
"""

import collections
import io
import pathlib
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import h5py
import keras
import numpy as np
from google.protobuf import empty_pb2, unknown_fields

from unitprune.models.keras2.config import Builder, Config, keras_3_name, parse
from unitprune.utils import files
from unitprune.utils.lazy_tensorflow import tf

# Fields of Keras 2's message SavedObject, whose definition is not installed.
_NODE_PATH, _METADATA = 3, 5


def load_hdf5(path: pathlib.Path) -> keras.Model:
    """Loads an HDF5 file. It has a group of weights for each top layer's name."""
    builder = Builder()
    with h5py.File(path) as file:
        model = builder.model(parse(file.attrs["model_config"]))
        groups, names = file["model_weights"], list[str]()
        groups.visit(names.append)
        stored = {
            keras_3_name(name): name for name in names if _weight_names(groups[name])
        }
        for layer in builder.layers(model):
            leaves = list(builder.leaves(layer))
            wanted = [w for each in leaves for w in each.trainable_weights]
            wanted += [w for each in leaves for w in each.non_trainable_weights]
            if wanted:
                group = groups[stored[layer.name]]
                _assign(wanted, [_array(group, x) for x in _weight_names(group)])
    return _finished(model, builder)


def _weight_names(group: h5py.Group) -> list[Any]:
    """A list that is too long for one attribute is stored in numbered parts."""
    parts = [key for key in group.attrs if key.startswith("weight_names")]
    parts.sort(key=lambda key: (len(key), key))
    return [name for key in parts for name in group.attrs[key]]


def _array(group: h5py.Group, name: Any) -> np.ndarray:
    stored = group[name]
    if stored.file != group.file or stored.external or stored.is_virtual:
        raise ValueError(f"The weight {name} points to another file.")
    return np.asarray(stored)


def load_archive(path: pathlib.Path) -> keras.Model:
    """Loads a .keras file. Its weights are stored by attribute and by layer class."""
    builder = Builder()
    with zipfile.ZipFile(path) as archive:
        model = builder.model(parse(archive.read("config.json")))
        content = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(content) as file:
        names: list[str] = []
        file.visit(names.append)
        stored = {
            _usual_path(name): _array(file, name)
            for name in names
            if isinstance(file[name], h5py.Dataset)
        }
    count = _load_owner(model, stored, builder, set())
    if count != len(model.weights):
        raise ValueError(f"It has {count} of the model's {len(model.weights)} weights.")
    return _finished(model, builder)


def _usual_path(name: str) -> str:
    """Windows wrote backslashes, and Keras 2.12 had another name for the layers."""
    return name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def _load_owner(
    owner: Any, stored: dict[str, np.ndarray], builder: Builder, seen: set[int]
) -> int:
    """Loads the weights of a layer or a list of layers, and returns their number."""
    if id(owner) in seen:
        return 0
    seen.add(id(owner))
    below: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, array in stored.items():
        head, _, rest = name.partition("/")
        below[head][rest] = array
    own = below.pop("vars", {})
    if own:
        owner.load_own_variables(own)
    return len(own) + sum(
        _load_owner(child, below[name], builder, seen)
        for name, child in _children(owner, below, builder)
        if name in below
    )


def _children(
    owner: Any, names: Iterable[str], builder: Builder
) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, list | tuple):
        counts = collections.Counter[str]()
        for layer in owner:
            kind = _snake_case(type(layer).__name__)
            yield f"{kind}_{counts[kind]}" if counts[kind] else kind, layer
            counts[kind] += 1
    elif builder.layers(owner):
        yield "layers", builder.layers(owner)
    else:
        for name in names:
            child = getattr(owner, name, None) or getattr(owner, name.lstrip("_"), None)
            if child is not None:
                yield name, child


def _snake_case(name: str) -> str:
    name = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)
    return re.sub("([a-z])([A-Z])", r"\1_\2", name).lower()


def saved_model_metadata(folder: pathlib.Path) -> Config | None:
    """What Keras 2 noted about the model in a SavedModel, if Keras 2 wrote it."""
    from tensorflow.core.protobuf import saved_model_pb2

    notes = folder / "keras_metadata.pb"
    if notes.is_file():
        nodes = (dict(_fields(node)) for _, node in _fields(notes.read_bytes()))
        text = next(node[_METADATA] for node in nodes if node[_NODE_PATH] == b"root")
    else:  # Up to TensorFlow 2.4, the notes were beside the graph.
        content = (folder / files.SAVED_MODEL).read_bytes()
        graph = saved_model_pb2.SavedModel.FromString(content).meta_graphs[0]
        objects = graph.object_graph_def.nodes
        text = objects[0].user_object.metadata if objects else ""
    return parse(text) if text else None


def _fields(message: bytes) -> list[tuple[int, Any]]:
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def load_saved_model(folder: pathlib.Path, metadata: Config) -> keras.Model:
    """Loads a SavedModel. Its checkpoint lists the variables layer by layer."""
    from tensorflow.core.protobuf import trackable_object_graph_pb2

    builder = Builder()
    model = builder.model(metadata)
    reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
        reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    ).nodes
    children = {child.local_name: child.node_id for child in nodes[0].children}
    variables = (nodes[x.node_id] for x in nodes[children["variables"]].children)
    wanted = [
        weight
        for layer in builder.leaves(model)
        for weight in layer.trainable_weights + layer.non_trainable_weights
    ]
    _assign(
        wanted, [reader.get_tensor(x.attributes[0].checkpoint_key) for x in variables]
    )
    return _finished(model, builder)


def _assign(weights: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    distinct = list({id(weight): weight for weight in weights}.values())
    if [tuple(w.shape) for w in distinct] != [np.shape(x) for x in arrays]:
        raise ValueError(
            f"The {len(arrays)} weights that it has for {distinct[0].path} and what "
            f"follows do not fit the {len(distinct)} that Keras 3 makes."
        )
    for weight, array in zip(distinct, arrays, strict=True):
        weight.assign(array)


def _finished(model: keras.Model, builder: Builder) -> keras.Model:
    """`Normalization` computes with copies of its weights, which this renews."""
    for layer in builder.leaves(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model
