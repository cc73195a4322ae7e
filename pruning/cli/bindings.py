"""Lists what gin can bind, for `--help` and for errors.

It reads the signatures from the source, since importing them would start TensorFlow.
"""

import ast
import importlib.resources
import re
import textwrap
from typing import Any, NamedTuple

from unitprune.utils import checks


class Configurable(NamedTuple):
    """A function or a class that gin configures, and its file in the package."""

    name: str
    file: str


_SHARED = (
    Configurable("get_datasets", "data/datasets.py"),
    Configurable("get_model", "models/model_load.py"),
    Configurable("generic_convnet", "models/arch.py"),
)
# What else belongs to an experiment that has this argument.
_BY_ARGUMENT = {
    "n_finetune": [Configurable("UnitPruner", "pruner.py")],
    "regularizer": [
        Configurable(name, "training/regularizers.py")
        for name in ("NetworkSlimming", "GroupLasso")
    ],
    "executor": [
        Configurable(name, "experiments/grid/executors.py")
        for name in ("process_pool", "dask_executor")
    ],
}
_KERAS = (
    "Keras's optimizers, schedules and losses can be named and bound too:\n"
    "  @keras.optimizers.AdamW    keras.optimizers.AdamW.weight_decay = 0.05"
)
_LONGEST_DEFAULT = 56


def overview(experiment: Configurable) -> str:
    """Every binding of an experiment, with its default."""
    found = all_defaults(experiment)
    sections = [
        "\n".join(f"  {name}.{key} = {value}" for key, value in defaults.items())
        for name, defaults in found.items()
    ]
    trains = "optimizer" in found[experiment.name]
    return "\n\n".join(
        ["Bindings, with their defaults:", *sections, *[_KERAS] * trains]
    )


def hint(message: str, experiment: Configurable) -> str:
    """What to add to gin's message, if that is about a wrong name."""
    found = all_defaults(experiment)
    argument = re.search(r"(\w+)' doesn't have a parameter named '(\w+)'", message)
    if argument and argument[1] in found:
        kind, known = f"binding of {argument[1]}:", found[argument[1]]
        return f"\n{checks.unknown(kind, argument[2], known, most=None)}"
    if function := re.search(r"No configurable matching .*?'@?([\w./]+)", message):
        return (
            f"\n{checks.unknown('function', function[1], found)} One of your own needs "
            "`@gin.configurable`, and an `import` of its module in the gin file.\n"
            f"{experiment.name} has the bindings: {', '.join(found[experiment.name])}."
        )
    return ""


def all_defaults(experiment: Configurable) -> dict[str, dict[str, str]]:
    """For an experiment and all that it uses, each binding with its default as text."""
    own = _defaults(experiment)
    more = [each for key in own for each in _BY_ARGUMENT.get(key, ())]
    return {experiment.name: own, **{x.name: _defaults(x) for x in (*_SHARED, *more)}}


def _defaults(configurable: Configurable) -> dict[str, str]:
    source = importlib.resources.files("unitprune").joinpath(configurable.file)
    module = ast.parse(source.read_text(encoding="utf-8"))
    definition = function = _member(module, configurable.name)
    if isinstance(definition, ast.ClassDef):
        function = _member(definition, "__init__")
    lists = {
        keyword.arg: ast.literal_eval(keyword.value)
        for decorator in definition.decorator_list
        for keyword in getattr(decorator, "keywords", ())
        if re.fullmatch(r"\[('\w+'(, )?)+\]", ast.unparse(keyword.value))
    }
    # Keyword-only arguments, which gin never binds here, are listed apart.
    values = function.args.defaults
    names = [each.arg for each in function.args.args[-len(values) :]]
    return {
        name: _text(module, value)
        for name, value in zip(names, values, strict=True)
        if name in lists.get("allowlist", names)
        and name not in lists.get("denylist", ())
    }


def _member(parent: ast.Module | ast.ClassDef, name: str) -> Any:
    return next(each for each in parent.body if getattr(each, "name", None) == name)


def _text(module: ast.Module, value: ast.expr) -> str:
    """A default, with a constant's value in place of its name."""
    constants = {
        ast.unparse(each.targets[0]): ast.unparse(each.value)
        for each in module.body
        if isinstance(each, ast.Assign)
    }
    text = ast.unparse(value)
    text = {**constants, "gin.REQUIRED": "(required)"}.get(text, text)
    return textwrap.shorten(text, _LONGEST_DEFAULT, placeholder=" ...")
