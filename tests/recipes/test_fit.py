import re
import warnings

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.recipes.helpers import (
    STEPS,
    X,
    Y,
    assert_same_weights,
    fit,
    gm,
    kernel,
    manager,
    mlp,
    recorder,
    zeros,
)
from unitprune import recipes
from unitprune.recipes import LearningRateFunctionModifier as Function

optimizers = keras.optimizers
SETUPS = {
    "sgd": lambda: mlp(optimizers.SGD(0.1, 0.9)),
    "adam": lambda: mlp("adam"),
    "adamw, ema": lambda: mlp(optimizers.AdamW(use_ema=True)),
    "muon, ema": lambda: mlp(optimizers.Muon(use_ema=True)),
    "mixed": lambda: mlp(
        optimizers.LossScaleOptimizer(optimizers.Adam()), "mixed_float16"
    ),
    "executions": lambda: mlp("adam", steps_per_execution=4),
}


def scheduled(step):
    return round(160 * (0.8 - 0.7 * (1 - step / (4 * STEPS)) ** 3))


@pytest.mark.parametrize("name", SETUPS)
def test_zeros_are_exactly_as_scheduled(name):
    model = SETUPS[name]()
    fit(model, epochs=1)
    seen, record = recorder(lambda: zeros(model))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sparsity")
        fit(model, manager(gm()).callback(), record)

    if name == "executions":
        steps = [STEPS * epoch + batch for epoch in range(4) for batch in (0, 4)]
    else:
        steps = [step - step % 3 for step in range(4 * STEPS)]
    assert seen == list(map(scheduled, steps))
    assert [zeros(model, x) for x in ("a", "b", "out")] == [128, 192, 29]


def test_slots_stay_zero_and_updates_do_not_retrace():
    model, traces = mlp("adam"), []
    plain = model.compute_loss
    model.compute_loss = lambda *xs, **ks: traces.append(1) or plain(*xs, **ks)
    seen, record = recorder(lambda: len(traces))

    fit(model, manager(gm(end_epoch=2)).callback(), record)

    slots = [v.numpy() for v in model.optimizer.variables if v.shape == (8, 20)]
    assert seen[1] == len(traces) > 0
    assert len(slots) == 2
    for slot in slots:
        np.testing.assert_array_equal(slot == 0, kernel(model) == 0)


def test_masks_are_released_or_start_from_the_weights():
    model = manager(gm(final_sparsity=0.5)).apply(mlp())
    falling = gm(
        init_sparsity="__FROM_PARAM__",
        final_sparsity=0.1,
        end_epoch=2,
        leave_enabled=False,
    )
    seen, record = recorder(lambda: zeros(model))

    fit(model, manager(falling).callback(), record)

    assert seen[0] == 80 > seen[11] > 16
    assert seen[-1] == 0


def test_constant_pruning_holds_until_its_end():
    model = mlp()
    model.get_layer("a").kernel.assign(kernel(model) * (np.arange(20) % 2))
    seen, record = recorder(lambda: zeros(model))
    holding = recipes.ConstantPruningModifier(params="__ALL_PRUNABLE__", end_epoch=1)

    fit(model, manager(holding).callback(), record, epochs=2)

    assert seen == [80] * 7 + [0] * 5


def rate(lr_class, **lr_kwargs):
    return recipes.LearningRateModifier(
        lr_class=lr_class, lr_kwargs=lr_kwargs, init_lr=0.1, start_epoch=0
    )


def function(name, end=10):
    return Function(
        lr_func=name,
        init_lr=0.1,
        final_lr=0.001,
        start_epoch=0,
        end_epoch=end,
        cycle_epochs=2,
    )


@pytest.mark.parametrize(
    ("modifier", "expected"),
    [
        (function("linear"), {2.5: 0.07525, 10: 0.001, 12: 0.001}),
        (function("cosine"), {2.5: 0.085502, 5: 0.0505}),
        (function("cyclic_linear"), {1: 0.047895, 1.9: 0.001, 2: 0.1, 10: 0.001}),
        (function("cyclic_linear", 3), {2: 0.1, 2.3: 0.067, 2.9: 0.001}),
        (rate("StepLR", step_size=3, gamma=0.5), {2.9: 0.1, 7: 0.025}),
        (rate("ExponentialLR", gamma=0.9), {2.5: 0.081}),
        (rate("MultiStepLR", milestones=[4, 8], gamma=0.1), {4: 0.01, 9: 0.001}),
        (
            rate("CosineAnnealingWarmRestarts", lr_min=0.001, cycle_epochs=4),
            {5: 0.085502},
        ),
    ],
)
def test_rates(modifier, expected):
    found = {epoch: modifier.learning_rate_at(epoch, 10) for epoch in expected}

    assert found == pytest.approx(expected, abs=1e-6)


def test_rates_follow_each_other_across_fits():
    model = mlp()
    later = recipes.SetLearningRateModifier(learning_rate=0.5, start_epoch=1)
    callback = manager(later, function("linear", 1)).callback()
    seen, record = recorder(lambda: float(model.optimizer.learning_rate.numpy()))

    for _ in range(2):
        fit(model, callback, record, epochs=1)

    assert seen == pytest.approx([*np.linspace(0.1, 0.001, 7)[:-1], *[0.5] * 6])


def test_weight_decay_takes_effect_after_tracing():
    model = mlp(optimizers.SGD(0.5))
    model.compile(model.optimizer, lambda y, out: 0 * keras.ops.sum(out, axis=-1))
    before = kernel(model)
    decay = recipes.SetWeightDecayModifier(weight_decay=0.2, start_epoch=1)

    fit(model, manager(decay).callback(), epochs=2)

    np.testing.assert_allclose(kernel(model), before * 0.9**STEPS, rtol=1e-5)


@pytest.mark.parametrize("trainable", [False, True])
def test_trainability_takes_effect_after_tracing_and_is_restored(trainable):
    model = mlp(optimizers.Adam(use_ema=True))
    model.get_layer("a").trainable = not trainable
    fit(model, epochs=1)
    change = recipes.TrainableParamsModifier(
        params=["re:a\\.", "c"],
        params_strict=False,
        trainable=trainable,
        start_epoch=1,
        end_epoch=2,
    )
    seen, record = recorder(lambda: kernel(model))

    fit(model, manager(change).callback(), record, epochs=3)

    moved = [(seen[STEPS * i] != seen[STEPS * i + 5]).any() for i in range(3)]
    assert moved == [not trainable, trainable, not trainable]
    assert int(model.optimizer.iterations.numpy()) == 4 * STEPS


@pytest.mark.parametrize("softmax", [False, True])
def test_the_distillation_loss(softmax):
    model, teacher = mlp(optimizers.SGD(0.0)), mlp()
    teacher.set_weights([2 * w for w in teacher.get_weights()])
    p, q = (scipy.special.softmax(m(X).numpy() / 3, axis=1) for m in (teacher, model))
    task = model.evaluate(X, Y, verbose=0)
    if softmax:
        teacher.add(keras.layers.Softmax())
    distilling = recipes.DistillationModifier(
        hardness=0.25, temperature=3, start_epoch=1, distill_output_keys=["logits"]
    )

    history = fit(model, manager(distilling).callback(teacher=teacher), epochs=2)

    mixed = 0.75 * task + 0.25 * 9 * (p * np.log(p / q)).sum(axis=1).mean()
    assert history.history["loss"] == pytest.approx([task, mixed], rel=1e-5)
    assert fit(model, epochs=1).history["loss"] == pytest.approx([task])
    with pytest.warns(UserWarning, match="no `teacher`"):
        manager(distilling).callback(steps_per_epoch=1).setup(model)


def test_ending_short_warns_with_both_figures():
    with pytest.warns(
        UserWarning, match=r"sparsity of 63\.1%.*final sparsity is 80.0%"
    ):
        fit(mlp(), manager(gm()).callback(), epochs=2)


@pytest.mark.parametrize("order", [1, -1])
def test_restored_best_weights_are_kept_and_reported(order):
    model = mlp()
    stopping = keras.callbacks.EarlyStopping(
        "loss", min_delta=9, patience=9, restore_best_weights=True
    )

    with pytest.warns(UserWarning, match=r"of 33\.\d%.* 80.0%. Earlier weights were"):
        fit(model, *[manager(gm()).callback(), stopping][::order])
    assert zeros(model) == scheduled(3)


def test_unknown_length_and_an_optimizer_schedule_are_refused():
    endless = (
        tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True).batch(4)
    )
    model = mlp()

    with pytest.raises(ValueError, match="Pass `steps_per_epoch`"):
        model.fit(endless, callbacks=[manager(gm()).callback()], verbose=0)
    model.fit(
        endless,
        epochs=4,
        callbacks=[manager(gm()).callback(steps_per_epoch=6)],
        verbose=0,
    )
    assert zeros(model) == 128
    with pytest.raises(ValueError, match="schedule of its own"):
        own = optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9))
        fit(mlp(own), manager(function("linear")).callback())


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*sparsity of")
@pytest.mark.parametrize("mask_type", ["unstructured", "filter"])
def test_a_resumed_fit_equals_an_unbroken_one(tmp_path, mask_type):
    decay = recipes.SetWeightDecayModifier(weight_decay=0.1, start_epoch=1)
    recipe = manager(
        gm(update_frequency=0.8, mask_type=mask_type), function("cosine"), decay
    )
    whole, loaded, restored = mlp("adam"), mlp("adam"), mlp("adam")
    fit(whole, recipe.callback())
    first, second = recipe.callback(), recipe.callback()
    with pytest.raises(KeyboardInterrupt):
        fit(
            mlp("adam"),
            keras.callbacks.BackupAndRestore(tmp_path / "b"),
            first,
            Interrupt(),
        )
    first.save(tmp_path / "state.npz")

    fit(loaded, second, initial_epoch=second.load(tmp_path / "state.npz", loaded))
    fit(restored, keras.callbacks.BackupAndRestore(tmp_path / "b"), recipe.callback())

    assert_same_weights(loaded, whole)
    assert_same_weights(restored, whole)
    with pytest.raises(ValueError, match="from another recipe"):
        manager(gm()).callback().load(tmp_path / "state.npz", mlp("adam"))


def test_the_logging_modifier(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(4, name="a"),
            keras.layers.Identity(),
            keras.layers.ReLU(),
            keras.layers.Dense(3, name="b"),
        ],
        name="m",
    )
    model.get_layer("b").quantize("int8")
    model.compile("sgd", "sparse_categorical_crossentropy")
    logging = recipes.SparsificationLoggingModifier(
        start_epoch=0, end_epoch=4, update_frequency=2
    )
    pruning = gm(params=["a.weight"], final_sparsity=0.25, end_epoch=0)

    fit(model, manager(logging, pruning).callback(log_dir=tmp_path))

    text = (tmp_path / "sparsification.log").read_text()
    lines = re.findall(r"^python (\S+) \[(\S+) - [\d.]+\]: (.*)$", text, re.MULTILINE)
    first = {tag: value for tag, step, value in lines if step == "0.0"}
    assert {step for tag, step, _ in lines if tag.endswith("Counts")} == {"0.0", "2.0"}
    assert first["SparsificationSummaries/OperationCounts"] == "{'Dense': 2, 'ReLU': 1}"
    assert first["SparsificationSummaries/QuantizedOperations/count"] == "1"
    assert first["SparsificationSummaries/PrunedParameters/count"] == "1"
    assert first["SparsificationPruning/SparseParameters/m/a/kernel/percent"] == "0.25"
    assert [(tag.partition("/")[2], x) for tag, x in first.items()][-7:] == [
        ("Dense/enabled", "False"),
        ("Dense/precision.weights/num_bits", "32"),
        ("ReLU/enabled", "False"),
        ("ReLU/precision", "None"),
        ("Dense_1/enabled", "True"),
        ("Dense_1/precision/weights/num_bits", "8"),
        ("Dense_1/precision/input_activations/num_bits", "8"),
    ]
    assert ("ParamPruning/m/a/kernel", "0", "0.25") in lines
    assert list(tmp_path.glob("events.out.tfevents.*"))
