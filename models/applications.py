"""Models and weights from `keras.applications`."""

import inspect
import itertools
import os
from collections.abc import Sequence
from typing import Any

import keras

APPLICATIONS = [
    name
    for name, member in vars(keras.applications).items()
    if name[0].isupper() and callable(member)
]

_SCALING_LAYERS = (keras.layers.Rescaling, keras.layers.Normalization)
_VGG16_NAMES = {"fc1": "dense_1", "fc2": "dense_2", "predictions": "output_1"}


def application(name: str, input_shape: Sequence[int], classes: int) -> keras.Model:
    """Builds one of `APPLICATIONS` untrained, from scaled images to logits."""
    build = getattr(keras.applications, name)
    options = {}
    if "include_preprocessing" in inspect.signature(build).parameters:
        options["include_preprocessing"] = False  # The dataset scales the images.
    model = build(
        weights=None,
        input_shape=tuple(input_shape),
        classes=classes,
        classifier_activation=None,
        **options,
    )
    return _without_scaling(keras.Model(model.input, model.output, name=name))


def _without_scaling(model: keras.Model) -> keras.Model:
    """Takes out the input scaling that EfficientNet has no switch for."""
    scaling = {
        layer.name
        for layer in itertools.takewhile(
            lambda layer: isinstance(layer, _SCALING_LAYERS), model.layers[1:]
        )
    }
    if not scaling:
        return model

    def call(layer: keras.Layer, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x if layer.name in scaling else layer(x, *args, **kwargs)

    return keras.models.clone_model(model, call_function=call)


def copy_vgg16(model: keras.Model, weights: str) -> None:
    """Copies Keras's VGG16 weights into a `vgg_16`. Its output needs 1000 classes.

    Args:
        model: A `vgg_16` for 224x224 images.
        weights: "imagenet", which Keras downloads, or a weights file.
    """
    if weights != "imagenet" and not os.path.isfile(weights):
        raise FileNotFoundError(
            f"`vgg16_weights` must be 'imagenet' or a file, and {weights!r} is neither."
        )
    try:
        source = keras.applications.VGG16(weights=weights)
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise OSError(
            f"Could not load the VGG16 weights {weights!r}. Without a network, set "
            f"`get_model.vgg16_weights` to a weights file of Keras's VGG16. ({error})"
        ) from error
    weighted = [layer for layer in source.layers if layer.weights]
    for number, layer in enumerate(weighted, start=1):
        target = model.get_layer(_VGG16_NAMES.get(layer.name, f"conv_{number}"))
        if target.kernel.shape == layer.kernel.shape:
            target.set_weights(layer.get_weights())
