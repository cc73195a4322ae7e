"""The engine on Keras's JAX backend, which needs a process of its own."""

import subprocess
import sys

PROGRAM = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
sys.modules["tensorflow"] = None
import keras, numpy as np, unitprune
from tests import zoo

assert keras.backend.backend() == "jax"
for name in zoo.MODELS:
    model = zoo.MODELS[name]()
    analysis = unitprune.analyze(model)
    if name in ("composite", "recurrent", "unet"):
        units = {g.name: [0] for g in analysis.groups if not g.locked}
        small = unitprune.remove_units(model, units)
        assert unitprune.analyze(small).macs < analysis.macs
for name in ("residual", "attention"):
    model = zoo.MODELS[name]()
    x = zoo.batch(model, 120)[0]
    errors = []
    for repair in ("refit", "none"):
        options = {"keep_units": 0.6, "repair": repair, "check_scaling": False}
        small = unitprune.prune(model, x, **options).model
        errors.append(np.square(zoo.predict(small, x) - zoo.predict(model, x)).mean())
    assert errors[0] < errors[1], errors

hidden = keras.layers.Dense(8, "sigmoid", name="a")
model = zoo.chain((3,), hidden, keras.layers.Dense(2))
x, y = zoo.batch(model)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(use_ema=True), loss)
pruner = unitprune.UnitPruner(model, (x, y), "norm")
for count in (2, 4, 6):
    pruner.prune_layer("a", pruning_count=count)
    model.fit(x, y, batch_size=4, verbose=0)
    live = np.asarray(model.layers[1].kernel).any(axis=1).sum()
    assert live == 8 - count, (count, live)
"""


def test_the_engine_and_its_masks_run_on_jax_without_tensorflow(request):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        capture_output=True,
        text=True,
        cwd=request.config.rootpath,
    )

    assert done.returncode == 0, done.stderr[-3000:]
