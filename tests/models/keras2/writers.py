"""Writes files as Keras 2 lays them out, from configs and arrays."""

import io
import json
import zipfile

import h5py


def layer(kind, name, *calls, **config):
    config = {"name": name, "trainable": True, "dtype": "float32", **config}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": calls}


def on(*names, call=0, **arguments):
    """One call of a layer, on other layers' outputs."""
    return [[name, call, 0, arguments] for name in names]


def given(name, *shape):
    return layer("InputLayer", name, batch_input_shape=[None, *shape])


def sequential(name, *layers):
    config = {"name": name, "layers": layers}
    return {"class_name": "Sequential", "name": name, "config": config}


def functional(*layers, outputs):
    config = {
        "name": "model",
        "layers": layers,
        "input_layers": [[layers[0]["name"], 0, 0]],
        "output_layers": [[name, 0, 0] for name in outputs],
    }
    return {"class_name": "Functional", "config": config}


def write_hdf5(path, config, weights, training=None):
    """`weights` has a list of arrays for each top layer."""
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version="2.15.0", model_config=json.dumps(config))
        if training:
            file.attrs["training_config"] = json.dumps(training)
        groups = file.create_group("model_weights")
        for name, arrays in weights.items():
            group = groups.create_group(name)
            group.attrs["weight_names"] = [f"{name}/{i}:0" for i in range(len(arrays))]
            for key, array in zip(group.attrs["weight_names"], arrays, strict=True):
                group[key] = array
    return path


def write_archive(path, config, weights):
    """`weights` has a list of arrays for each path of attributes."""
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for name, arrays in weights.items():
            for index, array in enumerate(arrays):
                file[f"{name}/vars/{index}"] = array
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", content.getvalue())
    return path
