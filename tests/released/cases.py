"""The calls that wrote `folders.zip` under version 0.1.0 (commit 9a0ecb7).

To write it again, run this file with that version installed:

    python cases.py folders.zip
"""

import contextlib
import os
import pathlib
import sys
import tempfile
import zipfile
from unittest import mock

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
import tensorflow as tf

import unitprune
from unitprune import recipes
from unitprune.experiments import (
    amc,
    compare,
    eval_layer,
    global_prune,
    prune_all_layers,
    train,
)

DATA = {"batch_size": 480, "val_size": 100, "eval_size": 80}  # Three steps an epoch.
SCORERS = [
    "norm",
    "abs_mrs",
    "abs_rs",
    "mrs",
    "rs",
    "rand",
    "reconstruction",
    "group_magnitude",
    "bn_scale",
    "fpgm",
    "lamp",
    "variance",
    "gate_gradient",
]
RECIPE = """
modifiers:
  - !GMPruningModifier
    params: [hidden.weight]
    init_sparsity: 0.1
    final_sparsity: 0.6
    start_epoch: 0
    end_epoch: 2
    update_frequency: 0.5
  - !GMPruningModifier
    params: [conv.weight]
    init_sparsity: 0.25
    final_sparsity: 0.5
    start_epoch: 0
    end_epoch: 1.5
    update_frequency: 0.5
    mask_type: filter
  - !SetLearningRateModifier
    learning_rate: 0.03
"""


def tiny_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, strides=2, name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(name="relu"),
            layers.Flatten(name="flatten"),
            layers.Dense(8, name="hidden"),
            layers.BatchNormalization(name="hidden_norm"),
            layers.ReLU(name="hidden_relu"),
            layers.Dense(10, name="logits"),
        ],
        name="tiny",
    )


def trained(source, outdir, **settings):
    return train.train_model(
        "digits",
        checkpoint_every_n_epoch=1,
        epochs=2,
        lr=0.1,
        outdir=outdir,
        data_options=DATA,
        model_options={"load_path": source},
        **settings,
    )


def with_recipe(source, outdir):
    return trained(source, outdir, recipe=RECIPE)


def by_layer(source, outdir):
    return prune_all_layers.prune_and_finetune_model(
        [("conv", 0.5), ("hidden", 0.25)],
        source,
        "digits",
        checkpoint_interval=1,
        n_finetune=4,
        epochs=2,
        lr=0.02,
        outdir=outdir,
        data_options=DATA,
    )


def by_unit(source, outdir):
    return global_prune.prune_and_finetune_model(
        "digits",
        n_units_target=2,
        checkpoint_interval=1,
        n_finetune=2,
        lr=0.02,
        model_dir=source,
        outdir=outdir,
        data_options=DATA,
    )


def sweep(source, outdir):
    methods = [(scorer, False) for scorer in SCORERS] + [("abs_mrs", True)]
    eval_layer.prune_layer_and_eval(
        "digits",
        methods,
        source,
        ["conv", "hidden"],
        n_exps=2,
        val_size=100,
        max_pruning_fraction=0.5,
        outdir=outdir,
        data_options=DATA,
    )


def comparison(source, outdir):
    compare.compare_methods(
        source,
        ["reconstruction", ("lamp", "global")],
        ["mean"],
        [0.5],
        [1],
        "digits",
        outdir=outdir,
        data_options=DATA,
    )


def search(source, outdir, agent="random", **settings):
    amc.search_widths(
        source,
        0.6,
        "digits",
        agent,
        episodes=3,
        outdir=outdir,
        data_options=DATA,
        **settings,
    )


def stochastic_search(source, outdir):
    search(source, outdir, pruning_method="stochastic-l1-rank")


def compiled(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.03, 0.9), loss, jit_compile=False)
    return model


def fit(model, callback, **settings):
    """Trains under `Model.fit`, for two steps an epoch."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(16, 8, 8, 1)), rng.integers(10, size=16)
    model.fit(x, y, 8, verbose=0, shuffle=False, callbacks=[callback], **settings)


def recipe_callback():
    return recipes.ScheduledModifierManager.from_yaml(RECIPE).callback(
        steps_per_epoch=2
    )


# Each experiment, and the file after whose first writing it was interrupted.
CASES = {
    trained: "checkpoint",
    with_recipe: "checkpoint",
    by_layer: "checkpoint",
    by_unit: "checkpoint",
    sweep: "sweep.csv",
    comparison: "compare.csv",
    search: "amc.csv",
    stochastic_search: "amc.csv",
}


@contextlib.contextmanager
def _interrupted_after(name):
    owner, method = unitprune.files, "write"
    if name == "checkpoint":
        owner, method = tf.train.CheckpointManager, "save"
    real = getattr(owner, method)

    def write_and_stop(target, *arguments):
        real(target, *arguments)
        if name == "checkpoint" or pathlib.Path(target).name == name:
            raise KeyboardInterrupt

    with (
        mock.patch.object(owner, method, write_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield


def _write_all(root):
    tiny_model().save(source := root / "source.keras")
    for run, last_file in CASES.items():
        run(source, root / run.__name__ / "finished")
        with _interrupted_after(last_file):
            run(source, root / run.__name__ / "interrupted")
    model = keras.saving.load_model(source)
    unitprune.plan_removal(model, {"conv": [1, 4]}).save(root / "plan.json")
    for epochs in (1, 2):
        callback = recipe_callback()
        fit(compiled(keras.saving.load_model(source)), callback, epochs=epochs)
        callback.save(root / f"state-{epochs}.npz")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        _write_all(pathlib.Path(folder))
        for path in sorted(pathlib.Path(folder).rglob("*")):
            if path.is_file() and "tb" not in path.parts and path.name != ".lock":
                archive.write(path, path.relative_to(folder))
