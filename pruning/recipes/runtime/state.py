"""A model's weights, masks and optimizer as named arrays, and back."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.methods import masks
from unitprune.recipes.runtime import selectors
from unitprune.recipes.runtime.sparsifier import Sparsifier

# Some of the `SECTIONS`, each with its arrays by name.
State = Mapping[str, Mapping[str, np.ndarray]]
SECTIONS = ("model", "optimizer", "sparsity")
_MASK = "_mask"


def of_model(model: keras.Model) -> dict[str, dict[str, np.ndarray]]:
    """A model's variables with their masks, and its optimizer's variables."""
    arrays = {}
    for name, variable in _named(model).items():
        arrays[name] = keras.ops.convert_to_numpy(variable)
        if isinstance(variable.constraint, masks.Mask):
            arrays[name + _MASK] = variable.constraint.numpy()
    state = {"model": arrays}
    if model.compiled and model.optimizer.built:
        variables = enumerate(model.optimizer.variables)
        state["optimizer"] = {
            str(i): keras.ops.convert_to_numpy(v) for i, v in variables
        }
    return state


def _named(model: keras.Model) -> dict[str, keras.Variable]:
    names = {id(p.variable): p.name for p in selectors.parameters(model)}
    counted = {id(v) for metric in model.metrics for v in metric.variables}
    variables = [v for v in model.variables if id(v) not in counted]
    return {names.get(id(v), f"{v.path}:{i}"): v for i, v in enumerate(variables)}


def has_masks(state: State) -> bool:
    """Whether any weight comes with its mask."""
    return any(name + _MASK in state["model"] for name in state["model"])


def _stored_names(
    model: keras.Model, state: State, source: str
) -> list[tuple[Any, str]]:
    """Pairs variables with stored names by position, as Keras numbers names anew."""
    arrays = state["model"]
    names = [
        n for n in arrays if not (n.endswith(_MASK) and n[: -len(_MASK)] in arrays)
    ]
    shapes = [np.shape(arrays[name]) for name in names]
    for variables in (list(_named(model).values()), model.weights):
        if [tuple(v.shape) for v in variables] == shapes:
            return list(zip(variables, names, strict=True))
    raise ValueError(
        f"{source} holds the weights of another model than {model.name!r}."
    )


def restore_model(model: keras.Model, state: State, source: str) -> None:
    """Assigns a state's variables, once all of them are known to fit."""
    pairs = []
    if "model" in state:
        pairs = [(v, state["model"][n]) for v, n in _stored_names(model, state, source)]
    if "optimizer" in state and model.compiled:
        if not model.optimizer.built:
            with backend.scope(model):
                model.optimizer.build(model.trainable_weights)
        variables, stored = model.optimizer.variables, list(state["optimizer"].values())
        if [tuple(v.shape) for v in variables] != list(map(np.shape, stored)):
            raise ValueError(
                f"{source} is from another optimizer. Compile the model as it was."
            )
        pairs += zip(variables, stored, strict=True)
    for variable, value in pairs:
        variable.assign(value)


def restore_masks(sparsifier: Sparsifier, model: keras.Model, state: State) -> None:
    """Takes the masks from a state that has no schedule, as far as it has them."""
    if "model" not in state:
        return
    names = {id(v): name for v, name in _stored_names(model, state, "The state")}
    chosen = []
    for target in sparsifier.targets:
        parameter, blocks = next(iter(target.blocks.items()))
        mask = state["model"].get(names[id(parameter.variable)] + _MASK)
        known = None if mask is None else blocks.scores(mask.astype(float)) == 0
        chosen.append(target.masked if known is None else known)
    sparsifier.assign(chosen)
