"""Trains a pruned model: from its own weights, from new ones, or from the first."""

import pathlib
from typing import Any

import keras

from unitprune import analysis
from unitprune.backend import sublayers
from unitprune.experiments.common import provenance
from unitprune.experiments.common.setup import Setup
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import shrink
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.models import model_files
from unitprune.training import batch_norm, optimization
from unitprune.training.hooks import AveragedWeights
from unitprune.training.loop import Loop, supervised
from unitprune.utils import files


def reinitialized(pruned: Structure, seed: int) -> Structure:
    """The same shape, with what it trains drawn anew by its own initialisers.

    Liu et al. 2019, "Rethinking the Value of Network Pruning".
    """
    # Each network draws its own, even where two are cut to the same shape.
    digest = files.digest([seed, provenance.weights(pruned.model)])
    keras.utils.set_random_seed(int(digest, 16) % 2**31)
    fresh = dict(sublayers.walk(keras.models.clone_model(pruned.model, recursive=True)))
    copy = shrink.copy(pruned)
    for path, layer in sublayers.walk(copy.model):
        is_norm = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        weights = map(sublayers.own_weights, (layer, fresh[path]))
        for old, new in zip(*weights, strict=True):
            if old.trainable or is_norm:
                old.assign(new)
    return copy


def rewound(initial: pathlib.Path, setup: Setup, plan: Plan) -> Structure:
    """The units of a plan, with the weights that they had before training.

    Frankle and Carbin 2019, "The Lottery Ticket Hypothesis".
    """
    examples = setup.examples["subset_val"].first(2)
    model = analysis.apply_plan(model_files.load_file(initial), plan, examples)
    return discovery.find_groups(tracer.trace_like(model, setup.structure.network))


def train(
    structure: Structure,
    setup: Setup,
    optimizer: keras.Optimizer,
    loss: Any,
    epochs: int,
) -> None:
    """Trains a model in place, on the setup's data."""
    model, datasets = structure.model, setup.datasets
    steps = epochs * datasets.steps_per_epoch
    model.compile(optimizer, jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    task = optimization.with_loss(setup.collector.task.of_copy(structure), loss)
    loop = Loop(model, supervised(task), [AveragedWeights(steps)])
    batches = datasets.training_batches(0)
    loop.run(batches, steps, None)
    batch_norm.Statistics(
        structure.network, lambda: batches, datasets.steps_per_epoch
    ).fit()
