"""The layers and variables inside any layer, whether or not it can be traced."""

import functools
from collections.abc import Iterator
from typing import Any

import keras

# TensorFlow's index of an object's parts, which it makes again when that is missing.
_CHECKPOINT_INDEX = (
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_deferred_dependencies",
    "_self_unconditional_dependency_names",
    "_self_update_uid",
)


def sublayers(layer: Any) -> list[keras.Layer]:
    """The layers that a layer or model holds directly."""
    if isinstance(layer, keras.Model):
        return layer.layers
    held = keras.tree.flatten(list(vars(layer).values()))
    return list({id(x): x for x in held if isinstance(x, keras.Layer)}.values())


def walk(root: keras.Layer) -> Iterator[tuple[tuple[str, ...], keras.Layer]]:
    """The root and every layer in it, once, with the names that lead there."""
    seen, waiting = set(), [(tuple[str, ...](), root)]
    while waiting:
        path, layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            waiting += [((*path, x.name), x) for x in reversed(sublayers(layer))]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights, without those of the layers in it."""
    inner = {id(w) for each in sublayers(layer) for w in each.weights}
    return [w for w in layer.weights if id(w) not in inner]


def states(layer: keras.Layer) -> list[keras.Variable]:
    """What the stateful recurrent layers in a layer remember. It is in no weights."""
    recurrent = (x for _, x in walk(layer) if isinstance(x, keras.layers.RNN))
    return keras.tree.flatten([x.states for x in recurrent if x.stateful and x.built])


def twin(layer: Any, kind: type | None = None, **changes: Any) -> Any:
    """A layer that shares all its parts with this one, but for some attributes."""
    other: Any = object.__new__(kind or type(layer))
    vars(other).update({**vars(layer), **changes})
    return other


def duplicate(thing: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of a built layer with variables of its own, made without its config."""
    made = {} if made is None else made
    again = functools.partial(duplicate, made=made)
    if id(thing) in made:
        return made[id(thing)]
    if isinstance(thing, keras.Variable):
        settings = {
            "dtype": thing.dtype,
            "trainable": thing.trainable,
            "name": thing.name,
        }
        made[id(thing)] = keras.Variable(thing.numpy(), **settings)
        made[id(thing)].regularizer = thing.regularizer
        # A pruning mask stays with the original. It wraps the user's constraint.
        constraint = thing.constraint
        made[id(thing)].constraint = getattr(constraint, "inner", constraint)
    elif isinstance(thing, keras.Function | keras.Sequential):
        made[id(thing)] = keras.models.clone_model(thing, clone_function=again)
    elif isinstance(thing, keras.Layer | keras.Metric | keras.random.SeedGenerator):
        made[id(thing)] = twin(thing)
        own = vars(made[id(thing)])
        for name, held in list(own.items()):
            if name in _CHECKPOINT_INDEX:
                del own[name]
            else:  # Its earlier calls belong to the original's graph.
                own[name] = [] if name.endswith("bound_nodes") else again(held)
    elif isinstance(thing, dict):
        return {key: again(x) for key, x in thing.items()}
    elif isinstance(thing, list) or type(thing) is tuple:
        return (list if isinstance(thing, list) else tuple)(map(again, thing))
    return made.get(id(thing), thing)


def replace_variable(
    layer: keras.Layer, old: keras.Variable, new: keras.Variable
) -> None:
    """Puts another variable in every place where a layer holds this one."""
    for _, each in walk(layer):
        for name, held in list(vars(each).items()):
            if held is old:
                vars(each)[name] = new
            elif isinstance(held, list):
                for index in [i for i, x in enumerate(held) if x is old]:
                    list.__setitem__(held, index, new)


def is_stock(thing: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def runs_own_code(layer: keras.Layer) -> bool:
    """Whether a layer, or one inside it, runs code that is not Keras's."""
    return any(
        isinstance(each, keras.layers.Lambda) or not is_stock(stock_class(each))
        for _, each in walk(layer)
    )


def stock_class(layer: Any) -> type:
    """A layer's class, or the stock one that it extends with nothing but settings."""
    for kind in type(layer).__mro__:
        if is_stock(kind):
            return type(layer) if kind in (keras.Layer, keras.Operation) else kind
        methods = {name for name, x in vars(kind).items() if hasattr(x, "__get__")}
        if methods - {
            "__init__",
            "get_config",
            "from_config",
            "__dict__",
            "__weakref__",
        }:
            break
    return type(layer)


def is_plain(layer: Any) -> bool:
    """Whether no part of a layer has LoRA, whose weights the rules do not know."""
    return not any(getattr(each, "lora_enabled", False) for _, each in walk(layer))
