"""The search for a speed-up, on a made-up machine whose times are known."""

import keras
import numpy as np
import pytest

import unitprune
from tests import zoo
from unitprune.backend import litert
from unitprune.backend.macs import counter
from unitprune.graph.groups import discovery
from unitprune.graph.surgery.edits import Edits
from unitprune.inputs.examples import Chunk
from unitprune.methods.allocation import cost_model, latency
from unitprune.methods.allocation.decisions import EDITS, Candidates
from unitprune.methods.allocation.speed import SpeedBudget
from unitprune.methods.evaluation import timing


def seconds(variables):
    """Each call costs 300, and a weight 1, or 5 in a kernel that reads 40 inputs."""
    return 300 + sum(
        np.prod(v.shape) * (5 if v.shape[0] == 40 else 1)
        for v in variables
        if len(v.shape) > 1
    )


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(
        timing.Runtime,
        "runners",
        lambda self, jobs: [seconds(job.variables) for job in jobs],
    )
    monkeypatch.setattr(
        timing, "take_turns", lambda times, *_: np.array([times], float)
    )


def two_branches():
    inputs = keras.Input((40,))
    slow = keras.layers.Dense(48, "tanh", name="slow")(inputs)
    fast = keras.layers.Dense(48, "tanh", name="fast")(
        keras.ops.pad(inputs, ((0, 0), (0, 1)))
    )
    return zoo.head(inputs, keras.layers.Concatenate()([slow, fast]))


def test_the_cut_is_just_fast_enough_and_comes_from_the_slow_layer(machine):
    model = two_branches()

    result = unitprune.prune(
        model, zoo.batch(model, 400)[0], speedup=1.5, round_to=2, edits="width"
    )

    assert 1.5 <= seconds(model.weights) / seconds(result.model.weights) <= 1.5 * 1.05
    assert (
        result.model.get_layer("slow").units < 32 < result.model.get_layer("fast").units
    )


def test_an_unreachable_speedup_says_what_can_be_reached(machine):
    model = two_branches()
    most = seconds(model.weights) / (300 + (200 + 41 + 6))

    with pytest.raises(
        ValueError, match=f"the most is about {int(100 * most) / 100:g} in keras"
    ):
        unitprune.prune(model, zoo.batch(model, 40)[0], speedup=99, edits="width")
    with pytest.raises(ValueError, match="more than 1"):
        unitprune.prune(model, zoo.batch(model, 40)[0], speedup=0.5)


@pytest.mark.parametrize(
    "name", ["attention", "recurrent", "inverted_residual", "sliced", "video"]
)
def test_every_kind_of_layer_can_be_timed(name, monkeypatch):
    """A call takes 1e6 and 7 for each MAC that it runs, so no one rate would fit."""

    def duration(job):
        inputs = list(map(keras.ops.convert_to_tensor, job.inputs))
        return 1e6 + 7 * counter.count(job.function, inputs)

    monkeypatch.setattr(
        timing.Runtime, "runners", lambda self, jobs: list(map(duration, jobs))
    )
    monkeypatch.setattr(timing, "take_turns", lambda times, *_: np.array([times]))
    structure, _ = discovery.open_model(zoo.MODELS[name](), None)
    candidates = Candidates.find(structure, EDITS, ())
    sample = Chunk([zoo.batch(structure.model)[0]], None)
    runtime = timing.Runtime("keras", 3)
    budget = SpeedBudget(structure, candidates, runtime, sample, 3, structure)
    terms = latency.timed_terms(structure, budget.decisions, runtime)
    budget.cost_model = cost_model.CostModel(terms, budget.decisions, 0)
    time, work = (
        budget.problem(),
        cost_model.counted(structure, budget.decisions, "macs"),
    )
    whole = [decision.sizes[-1] for decision in budget.decisions]

    for index, decision in enumerate(budget.decisions):
        smaller = [*whole[:index], decision.sizes[0], *whole[index + 1 :]]
        saved = 7 * 3 * (work(whole) - work(smaller))
        change = time.cost_changes(time.unchanged(), index)[0]
        assert -change == pytest.approx(saved, 0.1)
    assert any(len(decision.sizes) > 1 for decision in budget.decisions)


def test_savings_that_only_layers_alone_show_are_not_counted_on(monkeypatch):
    def fused(job):
        """In a whole model, a layer takes 1,000 whatever its size."""
        kernels = [v for v in job.variables if len(v.shape) > 1]
        return (
            1000 * len(kernels)
            if len(kernels) > 2
            else 1 + sum(np.prod(v.shape) for v in kernels)
        )

    monkeypatch.setattr(
        timing.Runtime, "runners", lambda _, jobs: list(map(fused, jobs))
    )
    monkeypatch.setattr(
        timing, "take_turns", lambda times, *_: np.array([times], float)
    )
    x = inputs = keras.Input((32,))
    for _ in range(4):
        x = x + keras.layers.Dense(32)(keras.layers.Dense(32, "tanh")(x))
    model = zoo.head(inputs, x)

    plan = unitprune.prune(model, zoo.batch(model, 200)[0], speedup=1.25).plan

    assert len(plan.dropped) == 1 and not plan.ranks


def test_blocks_alone_can_meet_a_speedup(machine):
    inputs = keras.Input((4,))
    x = keras.layers.Dense(8)(inputs)
    for _ in range(4):
        x = x + keras.layers.Dense(8, "tanh")(x)
    model = zoo.head(inputs, x)

    result = unitprune.prune(
        model, zoo.batch(model, 200)[0], speedup=1.2, edits="depth"
    )

    assert seconds(model.weights) / seconds(result.model.weights) >= 1.2
    assert len(result.plan.dropped) == 2  # 612 weights and calls, less 64 for each.


@pytest.mark.parametrize(("name", "error"), [("litert", 1e-4), ("litert_int8", 0.2)])
def test_litert_runs_the_model_itself(name, error):
    structure, _ = discovery.open_model(zoo.MODELS["residual"](), None)
    x = zoo.batch(structure.model, 4)[0]

    (found,) = timing.Runtime(name, 4).runner(structure, Chunk([x], None))().values()

    np.testing.assert_allclose(found, zoo.predict(structure.model, x), atol=error)


def test_a_crash_in_litert_is_an_error_and_not_the_end_of_the_process(monkeypatch):
    monkeypatch.setattr(litert, "_TRIAL", "import os; os.abort()")

    with pytest.raises(ValueError, match="interpreter crashes on this model"):
        litert.interpreter(b"")


def test_timing_stops_once_the_ratio_is_known(monkeypatch):
    clock, rng = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(mean, noise):
        return lambda: clock.append(clock.pop() + rng.normal(mean, noise))

    def measure(noise):
        runners = [taking(3, noise), taking(2, 0)]
        return timing.take_turns(runners, 3, 1e9, lambda x: x.error < 0.01)

    steady, noisy = measure(0.01), measure(0.2)

    assert len(steady) == 20
    assert 100 <= len(noisy) <= 220  # (1.25 * 0.1 / 0.01) ** 2 is 156.
    assert timing.Ratio.of(noisy).median == pytest.approx(1.5, abs=0.03)


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_cuts_that_are_fast_enough_the_truer_is_kept(
    machine, monkeypatch, order
):
    """One block adds nothing, and the other makes all the difference."""
    x = inputs = keras.Input((8,))
    for name, initializer in (("idle", "zeros"), ("needed", "he_normal")):
        hidden = keras.layers.Dense(64, "relu", kernel_initializer="he_normal")(x)
        x = x + keras.layers.Dense(8, kernel_initializer=initializer, name=name)(hidden)
    model = zoo.head(inputs, x)

    def each_block(budget, *_):
        keep = budget._structure.keep_all()
        blocks = [x.subject for x in budget.decisions if x.edit == "depth"]
        return [Edits(keep, dropped=[block]) for block in blocks][::order]

    monkeypatch.setattr(SpeedBudget, "search", each_block)

    plan = unitprune.prune(model, zoo.batch(model, 400)[0], speedup=1.2).plan

    assert plan.dropped == ("idle",)


@pytest.mark.parametrize(("speedup", "is_filled"), [(1.5, False), (1.93, True)])
def test_a_mixed_cut_has_a_rival_of_blocks(machine, monkeypatch, speedup, is_filled):
    """Two blocks give 1.91. Where that just misses, a third would be far too much."""
    x = inputs = keras.Input((32,))
    for scale in (0.001, 1, 1, 1):
        hidden = keras.layers.Dense(32, "tanh")(x)
        initializer = keras.initializers.VarianceScaling(scale)
        x = x + keras.layers.Dense(32, kernel_initializer=initializer)(hidden)
    model, search, found = zoo.head(inputs, x), SpeedBudget.search, []

    def spy(*args):
        found.extend(search(*args))
        return found

    monkeypatch.setattr(SpeedBudget, "search", spy)

    unitprune.prune(model, zoo.batch(model, 400)[0], speedup=speedup)

    mixed, rival = found
    assert mixed.dropped and (mixed.ranks or not mixed.keep.all())
    assert len(rival.dropped) == 2
    assert bool(rival.ranks or not rival.keep.all()) == is_filled
