"""A model from a user's own function."""

import inspect
import pathlib
import tempfile
from collections.abc import Callable, Sequence

import keras

from unitprune.models import model_files
from unitprune.utils import checks

# From `input_shape` and `n_classes` to a new model.
ModelFunction = Callable[..., keras.Model]


def build(function: ModelFunction, shape: Sequence[int], classes: int) -> keras.Model:
    """Calls the function, and returns its model, built."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, keras.Model):
        raise ValueError(
            "`model_arch_name` takes the function and not its model, so that the seed "
            "drives the weights. In gin, leave out the brackets: `@my_net`."
        )
    arguments = {"input_shape": tuple(shape), "n_classes": classes}
    by_name = arguments.keys() <= inspect.signature(function).parameters.keys()
    try:
        model = function(**arguments) if by_name else function(*arguments.values())
        if isinstance(model, keras.Model) and not model.built:
            model(keras.Input(shape))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The model function {name!r} fails for `input_shape` {tuple(shape)} and "
            f"`n_classes` {classes}: {checks.cause(error)}"
        ) from error
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"The model function {name!r} must return a `keras.Model`, but gave "
            f"{type(model).__name__}."
        )
    return model


def require_loadable(model: keras.Model) -> None:
    """Finds out before training whether later commands could open the model."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, f"{model.name}.keras")
        model.save(path)
        model_files.load_file(path)
