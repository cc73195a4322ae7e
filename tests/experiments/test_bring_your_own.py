"""One's own model, data, optimizer, schedule and loss, in the commands that train."""

import shutil

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests import stand_ins
from unitprune.experiments import global_prune, prune_all_layers, train
from unitprune.training import checkpoints, narrowing

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, 160)
X = np.uint8(RNG.integers(0, 100, (160, 6, 9)) + 70 * Y[:, None, None])
STEPS = 4
TRAINING = """
get_model.model_arch_name = @own_net
get_datasets.augmentation = 'shift'
{0}.optimizer = @keras.optimizers.AdamW
keras.optimizers.AdamW.weight_decay = 0.05
{0}.lr = 0.02
{0}.lr_schedule = @keras.optimizers.schedules.CosineDecay
{0}.loss = @keras.losses.CategoricalCrossentropy
keras.losses.CategoricalCrossentropy.label_smoothing = 0.3
"""


@gin.register
def own_net(input_shape, n_classes):
    return keras.Sequential(
        [
            layers.Conv2D(16, 3, activation="relu", name="conv"),
            layers.Dropout(0.1, name="dropout"),
            layers.GlobalAveragePooling2D(name="pool"),
            layers.Dense(n_classes, name="head"),
        ],
        name="own",
    )


@gin.register
def own_data():
    make = tf.data.Dataset.from_tensor_slices
    return make((X[:128], Y[:128])), make((X[128:], Y[128:]))


@pytest.fixture
def npz(tmp_path):
    path = tmp_path / "own.npz"
    np.savez(path, x_train=X[:128], y_train=Y[:128], x_test=X[128:], y_test=Y[128:])
    return path


def fit(data, outdir, model=own_net, **settings):
    options = {"model_options": {"model_arch_name": model}, "epochs": 1, **settings}
    return train.train_model(data, outdir=outdir, **options)


def interrupted(monkeypatch, run, outdir):
    """Stops a run after its first checkpoint, and starts it again."""
    save = checkpoints.Checkpointer._save

    def save_and_stop(self, period):
        save(self, period)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.Checkpointer, "_save", save_and_stop)
        run(outdir)
    run(outdir)


@pytest.mark.parametrize("command", ["train", "prune_all_layers", "global_prune"])
def test_each_command_resumes_exactly(command, npz, tmp_path, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_MACS_SAVED", 0)
    source = {"model_dir": fit(npz, tmp_path / "source").model_path.parent}
    source["checkpoint_interval"] = 1
    function, settings = {
        "train": (
            train.train_model,
            {"dataset_name": npz, "epochs": 3, "checkpoint_every_n_epoch": 1},
        ),
        "prune_all_layers": (
            prune_all_layers.prune_and_finetune_model,
            {"pruning_schedule": [("conv", 0.5)], "epochs": 3, **source},
        ),
        "global_prune": (
            global_prune.prune_and_finetune_model,
            {"n_units_target": 3, "n_finetune": STEPS, **source},
        ),
    }[command]
    gin.parse_config(TRAINING.format(f"{command}.{function.__name__}"))

    def run(outdir, **more):
        return function(outdir=outdir, log_interval=1, **settings, **more)

    run(tmp_path / "whole")
    interrupted(monkeypatch, run, tmp_path / "broken")

    stand_ins.assert_same_checkpoint(
        *(tmp_path / x / "ckpt-3" for x in ("whole", "broken"))
    )
    rates = stand_ins.summaries(tmp_path / "whole")["lr"]
    cosine = 0.01 * (1 + np.cos(np.pi * np.arange(3 * STEPS) / (3 * STEPS)))
    np.testing.assert_allclose(list(rates.values()), cosine, rtol=1e-4)
    for change in ({"optimizer": "adam"}, {"loss": "categorical_hinge"}):
        with pytest.raises(ValueError, match=f"`{next(iter(change))}` was"):
            run(tmp_path / "whole", **change)


@pytest.mark.parametrize("activation", [None, "softmax"])
@pytest.mark.parametrize(
    ("loss", "smoothing"),
    [
        (keras.losses.CategoricalCrossentropy(label_smoothing=0.3), 0.3),
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True), 0),
        ("categorical_crossentropy", 0),
    ],
)
def test_a_loss_gets_what_suits_the_model(npz, tmp_path, activation, loss, smoothing):
    def linear(shape, classes):
        ends = layers.Flatten(), layers.Dense(classes, activation)
        return keras.Sequential([keras.Input(shape), *ends])

    fit(npz, tmp_path / "run", linear, loss=loss, data_options={"batch_size": 128})

    model = keras.saving.load_model(tmp_path / "run" / "initial.keras")
    outputs = model(X[:128, ..., None] / 127.5 - 1).numpy()
    chances = outputs if activation else keras.ops.softmax(outputs).numpy()
    targets = np.eye(3)[Y[:128]] * (1 - smoothing) + smoothing / 3
    expected = -(targets * np.log(chances)).sum(axis=1).mean()
    logged = stand_ins.summaries(tmp_path / "run")["loss_train"][0]
    assert logged == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    ["adafactor", "nadam", keras.optimizers.RMSprop(momentum=0.5, use_ema=True)],
)
def test_other_optimizers_prune(npz, tmp_path, optimizer, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_MACS_SAVED", 0)
    full = fit(npz, tmp_path / "full")

    halved = prune_all_layers.prune_and_finetune_model(
        [("conv", 0.5)],
        tmp_path / "full",
        epochs=2,
        optimizer=optimizer,
        outdir=tmp_path / "half",
    )

    assert halved.macs == full.macs // 2
    rate = keras.optimizers.get(optimizer).learning_rate.numpy()
    assert stand_ins.summaries(tmp_path / "half")["lr"][0] == rate


def test_the_seed_drives_a_model_function(npz, tmp_path):
    kernels = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        fit(npz, tmp_path / name, seed=seed)
        model = keras.saving.load_model(tmp_path / name / "initial.keras")
        kernels.append(model.get_weights()[0])

    assert (kernels[0] == kernels[1]).all() and (kernels[0] != kernels[2]).all()


def test_a_run_remembers_its_data_but_runs_no_function(npz, tmp_path):
    def halve(source, **settings):
        return prune_all_layers.prune_and_finetune_model(
            [("conv", 0.5)], source, epochs=1, outdir=f"{source}_half", **settings
        )

    fit(npz, tmp_path / "file")
    fit(own_data, tmp_path / "function")
    (tmp_path / "moved").mkdir()
    moved = shutil.move(npz, tmp_path / "moved")

    with pytest.raises(FileNotFoundError, match="There is no file"):
        halve(tmp_path / "file")
    with pytest.raises(ValueError, match="dataset_name = @own_data"):
        halve(tmp_path / "function")
    by_file = halve(tmp_path / "file", dataset_name=moved)
    assert (
        by_file.test_loss
        == halve(tmp_path / "function", dataset_name=own_data).test_loss
    )


def head(*more):
    return lambda shape, classes: keras.Sequential([layers.Flatten(), *more])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": head(layers.Dense(10))}, "3 classes. A model function must"),
        ({"model": lambda shape, classes: None}, "must return a `keras.Model`"),
        ({"model": lambda: None}, "fails for `input_shape`"),
        ({"model": head(layers.Dense(3), layers.Lambda(lambda x: x))}, "Lambda"),
        ({"optimizer": 3}, "must be a Keras optimizer"),
        ({"lr_schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"lr_schedule": keras.optimizers.schedules.ExponentialDecay}, "decay_rate"),
        ({"loss": "crossentropi"}, "Cannot make `loss`"),
        ({"loss": lambda labels: 0}, "fails on class numbers"),
        ({"regularizer": "lasso"}, "must be @NetworkSlimming or @GroupLasso"),
        (
            {"optimizer": keras.optimizers.Adam(gradient_accumulation_steps=2)},
            "batch_size",
        ),
    ],
)
def test_bad_input_is_refused_before_training(npz, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(npz, tmp_path / "run", **settings)

    assert not (tmp_path / "run" / "run.json").exists()
