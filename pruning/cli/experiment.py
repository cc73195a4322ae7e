"""The commands that run a gin-configured experiment."""

import argparse
import contextlib
import functools
import importlib
import os
from typing import Any

from unitprune.cli import bindings, startup
from unitprune.utils import files

# Each command's function, in the module of the same name, and its summary.
_EXPERIMENTS = {
    "train": ("train_model", "Train a model."),
    "eval_layer": ("prune_layer_and_eval", "Compare pruning methods, layer by layer."),
    "prune_all_layers": (
        "prune_and_finetune_model",
        "Prune layers on a schedule, fine-tune and shrink.",
    ),
    "global_prune": (
        "prune_and_finetune_model",
        "Prune the weakest unit and fine-tune, again and again, then shrink.",
    ),
    "compare": ("compare_methods", "Compare scorers and repairs at equal MACs."),
    "amc": ("search_widths", "Let an agent search for each layer's width."),
}
# They register what only some commands use, and any command's gin file may bind.
_SHARED_MODULES = (
    "pruner",
    "training.optimization",
    "training.regularizers",
    "experiments.grid.executors",
)


class _Help(argparse.Action):
    """Prints a command's flags, and then its bindings."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **_: Any) -> None:
        print(f"{parser.format_help()}\n{bindings.overview(_configurable(self.const))}")
        parser.exit()


def _configurable(name: str) -> bindings.Configurable:
    return bindings.Configurable(_EXPERIMENTS[name][0], f"experiments/{name}.py")


def _other_selectors(name: str) -> list[str]:
    """How gin files name the functions of the other experiments."""
    own = _EXPERIMENTS[name][0]
    others = [(x, function) for x, (function, _) in _EXPERIMENTS.items() if x != name]
    return [
        *(function for _, function in others if function != own),
        *(f"{module}.{function}" for module, function in others),
    ]


def add_commands(commands: Any) -> None:
    """Adds the commands to the parser."""
    for name, (function, summary) in _EXPERIMENTS.items():
        parser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary} Bind the arguments of `{function}` with gin.",
            add_help=False,
        )
        parser.add_argument(
            "-h",
            "--help",
            action=_Help,
            nargs=0,
            const=name,
            help="Show these flags, and all that gin can bind.",
        )
        parser.add_argument(
            "--outdir",
            required=True,
            help="Folder for the results. A run in it resumes.",
        )
        parser.add_argument(
            "--gin_config",
            action="append",
            default=[],
            help=f"A gin file, or a shipped one such as {name}_small_conv. Repeatable.",
        )
        parser.add_argument(
            "--gin_binding",
            action="append",
            default=[],
            help=f'A binding, "{function}.argument=value". Repeatable; the last wins.',
        )
        parser.set_defaults(run=functools.partial(_run, name))


def _run(name: str, args: argparse.Namespace) -> object:
    from unitprune.cli import config

    outdir = os.path.expanduser(args.outdir)
    paths = [config.find_config(each) for each in args.gin_config]
    # The experiment takes this lock too, but only after TensorFlow has started.
    # In a cluster, only the chief may take it.
    early = os.path.isdir(outdir) and "TF_CONFIG" not in os.environ
    with files.locked(outdir) if early else contextlib.nullcontext():
        startup.start_tensorflow(args.imports, outdir)
        # Only this experiment is imported, so its bare name binds.
        module = importlib.import_module(f"unitprune.experiments.{name}")
        for shared in _SHARED_MODULES:
            importlib.import_module(f"unitprune.{shared}")
        experiment = _configurable(name)
        function = getattr(module, experiment.name)
        config.parse(paths, args.gin_binding, experiment, _other_selectors(name))
        config.require_bound(function)
        return function(outdir=outdir)
