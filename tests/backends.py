"""Runs the public calls on any backend, so that the backends can be compared.

A backend needs a process of its own: `python -m tests.backends FOLDER JOB...` writes
each job's result to `FOLDER/JOB.npz`. A job is `cut:MODEL`, `prune:MODEL`, or the name
of one of `CHECKS`, which assert for themselves.
"""

import contextlib
import inspect
import io
import os
import pathlib
import random
import subprocess
import sys
import traceback
from unittest import mock

if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Any import of it fails.

import keras
import numpy as np
from keras import layers

import unitprune
from tests import zoo
from unitprune import backend
from unitprune.backend import keras_internals
from unitprune.backend.tensors import to_numpy
from unitprune.cli import main
from unitprune.methods.evaluation import assessment

CHECKS = {}
# Tiny models spend their time in XLA's compiler.
QUICK_XLA = "--xla_backend_optimization_level=0"
ZOO_JOBS = [f"{kind}:{name}" for name in zoo.MODELS for kind in ("cut", "prune")]


def check(function):
    CHECKS[function.__name__] = function
    return function


def with_fixed_kernels(model, seed=0):
    """Each backend's initialisers draw other numbers."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(rng.normal(0, weight.numpy().size ** -0.25, weight.shape))
    return zoo.randomized(model)


def error(model, reference, x):
    return np.square(zoo.predict(model, x) - zoo.predict(reference, x)).mean()


def cut(name):
    model = with_fixed_kernels(zoo.MODELS[name]())
    analysis = unitprune.analyze(model)
    free = [g for g in analysis.groups if not g.locked and not g.inexact]
    small = unitprune.remove_units(model, {g.name: [0] for g in free if g.width > 1})
    return {
        "macs": [analysis.macs, unitprune.analyze(small).macs],
        "weights": np.concatenate([w.ravel() for w in small.get_weights()]),
        "outputs": zoo.predict(small, zoo.batch(model)[0]),
    }


def prune(name):
    model = with_fixed_kernels(zoo.MODELS[name]())
    x, unseen = (zoo.batch(model, 200, seed)[0] for seed in (0, 1))
    result = unitprune.prune(model, x, keep_units=0.7, check_scaling=False)
    return {
        "macs": result.report.after.macs,
        "error": error(result.model, model, unseen) / zoo.predict(model, x).var(),
    }


@check
def masks_hold_during_fit():
    hidden = layers.Dense(8, "sigmoid", name="a")
    model = zoo.chain((3,), hidden, layers.Dense(2))
    x, y = zoo.batch(model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(use_ema=True), loss)
    pruner = unitprune.UnitPruner(model, (x, y), "abs_mrs")
    for count in (2, 4):
        pruner.prune_layer("a", pruning_count=count)
        model.fit(x, y, batch_size=4, verbose=0)
        assert model.layers[1].kernel.numpy().any(axis=1).sum() == 8 - count
    assert error(pruner.shrink(), model, x) < 1e-10


@check
def gradients_are_right_and_inference_keeps_no_graph():
    at = {name: keras.ops.convert_to_tensor([1.0, 2.0]) for name in ("x", "unused")}
    layer = zoo.dense([[3.0], [4.0]])
    layer.build((1, 2))

    with backend.library_call():
        found = backend.gradient(lambda t: layer(t["x"][None] ** 2)[0, 0], at)
        assert not getattr(layer(at["x"][None]), "requires_grad", False)

    assert to_numpy(found["x"]).tolist() == [6, 16]
    assert to_numpy(found["unused"]).tolist() == [0, 0]


@check
def a_training_step_equals_that_of_fit():
    def compiled():
        hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l2")
        model = zoo.chain((3,), hidden, layers.BatchNormalization(), layers.Dense(2))
        model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
        model.optimizer.build(model.trainable_weights)
        return with_fixed_kernels(model)

    ours, theirs = compiled(), compiled()
    x = zoo.batch(ours)[0]

    def loss_of(x):
        return keras.ops.mean((ours(x, training=True) - x[:, :2]) ** 2) + sum(
            ours.losses
        )

    step = backend.training_step(loss_of, ours)
    for _ in range(3):
        step(x)
        theirs.train_on_batch(x, x[:, :2])

    for first, second in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(first, second, atol=1e-5)


@check
def a_student_learns_and_the_random_states_stay():
    teacher = with_fixed_kernels(zoo.mlp())
    frozen = layers.Dense(8, trainable=False)
    hidden = frozen, layers.BatchNormalization(), layers.Dropout(0.05)
    student = with_fixed_kernels(zoo.chain((5,), *hidden, layers.Dense(3, "softmax")))
    x = zoo.batch(teacher, 300)[0]
    weights = teacher.get_weights(), student.get_weights()
    keras.utils.set_random_seed(1)
    expected = random_draws()
    keras.utils.set_random_seed(1)

    result = unitprune.finetune(
        student, x, teacher=teacher, epochs=15, learning_rate=0.03
    )

    assert random_draws() == expected
    assert error(result.model, teacher, x) < 0.1 * error(student, teacher, x)
    assert (result.model.get_weights()[0] != frozen.kernel.numpy()).all()
    np.testing.assert_equal((teacher.get_weights(), student.get_weights()), weights)


def random_draws():
    draws = [random.random(), np.random.random(), float(keras.random.normal(()))]
    if keras.backend.backend() == "torch":
        draws.append(float(sys.modules["torch"].rand(())))
    if keras.backend.backend() == "tensorflow":
        draws.append(float(sys.modules["tensorflow"].random.normal(())))
    return draws


@check
def a_duplicate_has_parameters_of_its_own():
    block, x = zoo.Block(), np.ones((1, 4), "float32")
    expected = to_numpy(block(x))

    copy = keras_internals.duplicate(block)
    block.up.kernel.assign(np.zeros((4, 6)))

    np.testing.assert_array_equal(to_numpy(copy(x)), expected)
    for layer in (block, copy) if keras.backend.backend() == "torch" else ():
        assert set(map(id, layer.parameters())) == {
            id(v.value) for v in layer.variables
        }


@check
def padded_and_stateful_sequences_are_pruned_and_fine_tuned():
    tokens = np.random.default_rng(0).integers(1, 9, (80, 5))
    tokens[::2, 3:] = 0
    for batch_size in (None, 4):
        model = keras.Sequential(
            [
                keras.Input((5,), batch_size, "int32"),
                layers.Embedding(9, 8, mask_zero=True),
                layers.GRU(8, return_sequences=True, stateful=bool(batch_size)),
                layers.Dense(3, "softmax"),
            ]
        )
        result = unitprune.prune(with_fixed_kernels(model), tokens, keep_params=0.6)
        tuned = unitprune.finetune(result, tokens, batch_size=4, learning_rate=0.01)
        assert tuned.model.count_params() <= 0.6 * model.count_params()
        assert tuned.report.agreements[0].value > 0.6


@check
def the_commands_keep_the_backend():
    model, chosen = with_fixed_kernels(zoo.mlp()), os.environ["KERAS_BACKEND"]
    x = zoo.batch(model, 200)[0]
    model.save("model.keras")
    np.save("x.npy", x)
    flags = "--data=x.npy --keep_macs=0.6 --finetune_epochs=1 --output=small.keras"

    assert f"{5 * 8 + 8 * 6 + 6 * 3} MACs" in command("inspect model.keras")
    assert "2 steps of fine-tuning" in command(f"prune model.keras {flags}")
    assert "need TensorFlow" in command("inspect model.keras --data=digits")

    assert unitprune.analyze(keras.saving.load_model("small.keras")).macs <= 0.6 * 106
    assert os.environ["KERAS_BACKEND"] == keras.backend.backend() == chosen


def command(line):
    printed = io.StringIO()
    with (
        mock.patch("sys.argv", ["unitprune", *line.split()]),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        contextlib.suppress(SystemExit),
    ):
        main.main()
    return printed.getvalue()


def run(job):
    kind, _, name = job.partition(":")
    keras.utils.set_random_seed(0)
    with mock.patch.object(assessment, "_TIMING_SECONDS", 0):
        return {"cut": cut, "prune": prune}[kind](name) if name else CHECKS[job]()


def run_on(backend_name, jobs, folder):
    """Runs the jobs in one new process. A job that fails leaves its traceback."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends", str(folder), *jobs],
        env={**os.environ, "KERAS_BACKEND": backend_name, "XLA_FLAGS": QUICK_XLA},
        cwd=pathlib.Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def assert_as_on_tensorflow(job, folder):
    """Cuts are equal. `prune()` is as good, though rounding may pick other units."""
    failure = folder / f"{job}.txt"
    assert not failure.exists(), failure.read_text()
    found = np.load(folder / f"{job}.npz")
    if job.startswith("cut:"):
        expected = run(job)
        np.testing.assert_array_equal(found["macs"], expected["macs"])
        np.testing.assert_array_equal(found["weights"], expected["weights"])
        np.testing.assert_allclose(found["outputs"], expected["outputs"], 1e-4, 1e-4)
    elif job.startswith("prune:"):
        expected = run(job)
        np.testing.assert_allclose(found["macs"], expected["macs"], 0.05)
        np.testing.assert_allclose(found["error"], expected["error"], 0.1, 1e-4)


def refuse_numpy_as_a_gpu_does():
    """A PyTorch tensor on a GPU becomes an array only once Keras has moved it."""
    import torch

    convert = torch.Tensor.__array__

    def checked(tensor, *args, **kwargs):
        caller = inspect.currentframe().f_back.f_code.co_qualname
        if not caller.startswith("convert_to_numpy"):
            raise TypeError("NumPy cannot read a tensor on a GPU. Use `to_numpy`.")
        return convert(tensor, *args, **kwargs)

    torch.Tensor.__array__ = checked


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if keras.backend.backend() == "torch":
        refuse_numpy_as_a_gpu_does()
    for each in sys.argv[2:]:
        try:
            np.savez(f"{each}.npz", **(run(each) or {}))
        except Exception:
            pathlib.Path(f"{each}.txt").write_text(traceback.format_exc())
