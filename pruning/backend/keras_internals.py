"""Every use of something that Keras or TensorFlow does not make public.

`tests/backend/test_keras_internals.py` has a contract test for each.
"""

import contextlib
import copy
import functools
import sys
from typing import Any

import keras

# TensorFlow's index of what an object holds. It is made again when it is missing.
_CHECKPOINT_INDEX = (
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_deferred_dependencies",
    "_self_unconditional_dependency_names",
    "_self_update_uid",
)


def patch(owner: Any, **changes: Any) -> contextlib.ExitStack:
    """Replaces an object's attributes until the result is closed, as by `with`.

    It bypasses `setattr`, through which Keras would start to track the new values.
    """
    own, undo = vars(owner), contextlib.ExitStack()
    undo.callback(own.update, {name: own[name] for name in changes if name in own})
    for name in changes.keys() - own.keys():
        undo.callback(own.pop, name, None)
    own.update(changes)
    return undo


def attributes(thing: Any) -> dict[str, Any]:
    """What an object itself holds, by name. PyTorch stores sublayers apart."""
    return {**vars(thing), **vars(thing).get("_modules", {})}


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The very objects that `compile` was given, by its arguments' names.

    `get_compile_config` serialises them, which loses a user's own functions.
    """
    config = getattr(model, "_compile_config", None) if model.compiled else None
    return {} if config is None else dict(config.config)


def higher_is_better(metric: keras.Metric) -> bool | None:
    """Which way a metric improves, if it says so, as it does to `EarlyStopping`."""
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


def optimized_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that an optimizer was built for, in the order of its slots."""
    return list(optimizer._trainable_variables) if optimizer.built else []


def slot_lists(optimizer: keras.Optimizer) -> dict[str, list[Any]]:
    """An optimizer's lists with an entry for each weight, such as `momentums`."""
    count = len(optimized_weights(optimizer))
    return {
        name.lstrip("_"): held
        for name, held in vars(optimizer).items()
        if isinstance(held, list) and len(held) == count and name != "_variables"
    }


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Passes on what `exclude_from_weight_decay` was told. The config lacks it."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay") and "cache" not in name:
            setattr(target, name, value)


def shallow_copy(layer: Any, **changes: Any) -> Any:
    """A layer with the same weights and sublayers, but some other attributes."""
    other = object.__new__(type(layer))
    vars(other).update({**vars(layer), **changes})
    return other


def as_base_class(layer: keras.Layer, base: type[keras.Layer]) -> keras.Layer:
    """A `shallow_copy` that is an instance of a base class, and has its `call`."""
    fresh = vars(base.from_config(base.get_config(layer)))
    # What Keras has noted about `call`, and about the calls so far.
    notes = {k: x for k, x in fresh.items() if "call" in k or k.endswith("_nodes")}
    other = object.__new__(base)
    vars(other).update({**vars(layer), **notes})
    return other


def duplicate(thing: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of a built layer with variables of its own, made without its config.

    `made` has the copies so far, by the `id` of their originals.
    """
    made = {} if made is None else made
    again = functools.partial(duplicate, made=made)
    if id(thing) in made:
        return made[id(thing)]
    if isinstance(thing, keras.Variable):
        variable = made[id(thing)] = keras.Variable(
            thing.numpy(), dtype=thing.dtype, trainable=thing.trainable, name=thing.name
        )
        variable.regularizer = thing.regularizer
        # A pruning mask stays with the original. It wraps the user's constraint.
        variable.constraint = getattr(thing.constraint, "inner", thing.constraint)
    elif isinstance(thing, keras.Function | keras.Sequential):
        made[id(thing)] = keras.models.clone_model(thing, clone_function=again)
    elif isinstance(thing, keras.Layer | keras.Metric | keras.random.SeedGenerator):
        made[id(thing)] = shallow_copy(thing)
        own = vars(made[id(thing)])
        for name, held in list(own.items()):
            if name in _CHECKPOINT_INDEX:
                del own[name]
            else:  # Its earlier calls belong to the original's graph.
                own[name] = [] if name.endswith("bound_nodes") else again(held)
        _index_torch_parameters(made[id(thing)])
    elif isinstance(thing, dict):
        return {key: again(x) for key, x in thing.items()}
    elif isinstance(thing, list) or type(thing) is tuple:
        return (list if isinstance(thing, list) else tuple)(map(again, thing))
    return made.get(id(thing), thing)


def replace_variable(layer: Any, old: keras.Variable, new: keras.Variable) -> None:
    """Puts another variable wherever a layer, or one inside it, holds this one."""
    for each in layer._flatten_layers():
        for name, held in list(vars(each).items()):
            if held is old:
                vars(each)[name] = new
            elif isinstance(held, list):
                for index in [i for i, x in enumerate(held) if x is old]:
                    list.__setitem__(held, index, new)
        _index_torch_parameters(each)


def _index_torch_parameters(layer: Any) -> None:
    """Makes PyTorch's `parameters()` list the variables that the layer now has."""
    if "_torch_params" in attributes(layer):
        layer._track_variables()


def set_seeds_aside() -> contextlib.ExitStack:
    """Keras's and TensorFlow's global seeds return when the result is closed."""
    state = sys.modules[keras.backend.clear_session.__module__].GLOBAL_STATE_TRACKER
    seed = getattr(state, "global_random_seed", None)
    # Keras makes a new generator when it needs one, from Python's `random`.
    undo = patch(state, global_random_seed=seed, global_seed_generator=None)
    if sys.modules.get("tensorflow"):
        from tensorflow.python.eager import context

        eager = context.context()
        generator = copy.copy(getattr(eager, "_rng", None))
        undo.enter_context(patch(eager, _seed=eager._seed, _rng=generator))
    return undo


def uses_onednn() -> bool:
    """Whether TensorFlow has chosen oneDNN's kernels, which it does once."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())
