import itertools

import keras
import numpy as np
import pytest
from keras import layers

from tests import zoo
from unitprune.graph.groups import costs, discovery
from unitprune.graph.surgery import rebuild
from unitprune.methods.allocation import curve_scaling, decisions, problem
from unitprune.methods.allocation.budget import Budget
from unitprune.methods.allocation.decisions import EDITS, Candidates


def residual(width=32):
    inputs = keras.Input((6, 6, 8))
    x = zoo.conv(width, strides=2)(inputs)
    for _ in range(2):
        x = x + zoo.conv(width)(layers.BatchNormalization()(zoo.conv(width)(x)))
    return zoo.head(inputs, x)


def budget_for(model, measure, round_to=None, edits=EDITS):
    structure, _ = discovery.open_model(model, None)
    candidates = Candidates.find(structure, edits, ())
    return structure, Budget(structure, candidates, measure, round_to)


@pytest.mark.parametrize("measure", ["macs", "params"])
@pytest.mark.parametrize("name", [*zoo.MODELS, "all three edits"])
def test_a_choice_costs_what_its_rebuilt_model_does(name, measure):
    structure, budget = budget_for(zoo.MODELS.get(name, residual)(), measure, 1)
    posed, rng = budget.problem(), np.random.default_rng(3)
    choice = [
        int(rng.integers(len(x.sizes) // 2, len(x.sizes))) for x in posed.decisions
    ]
    for index, decision in enumerate(posed.decisions):
        if decision.edit != "width" and index % 2:
            choice[index] = 0

    edits = decisions.to_edits(structure, posed.decisions, choice)

    small = rebuild.rebuild(structure, edits).structure
    count = costs.macs(small, small.keep_all())
    count = count if measure == "macs" else small.model.count_params()
    assert posed.cost(choice) == pytest.approx(count, abs=0.5)
    assert name in zoo.MODELS or (
        edits.ranks and edits.dropped and not edits.keep.all()
    )


def squared_errors(decision):
    """Errors that grow as less stays, and are 0 for the last option."""
    left = np.arange(len(decision.sizes))[::-1] / len(decision.sizes)
    return (1 + len(decision.name) % 3) * np.square(left)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("name", problem.ALLOCATIONS)
def test_every_allocation_fills_the_budget_and_stays_within_it(name, share):
    _, budget = budget_for(residual(), "macs", 1, ["width"])
    posed = budget.problem(budget.limit(share), squared_errors, squared_errors)

    choice = problem.solve(name, posed)

    assert 0.98 * posed.limit <= posed.cost(choice) <= posed.limit
    assert choice == problem.solve(name, posed)


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
def test_measured_is_near_brute_force_across_the_jump_to_a_split(share):
    inputs = keras.Input((4, 4, 24))
    model = zoo.head(inputs, inputs + zoo.conv(24)(zoo.conv(24)(inputs)))
    _, budget = budget_for(model, "macs", 2)
    posed = budget.problem(budget.limit(share), squared_errors)

    def error(choice):
        live = (
            i
            for i in range(len(choice))
            if choice[posed.enclosing.get(i, i)] or i not in posed.enclosing
        )
        return sum(posed.errors[i][choice[i]] for i in live)

    every = itertools.product(*(range(len(x.sizes)) for x in posed.decisions))
    near = [x for x in every if 0.98 * posed.limit <= posed.cost(x) <= posed.limit]
    assert [x.edit for x in posed.decisions] == ["width", "rank", "rank", "depth"]
    assert error(problem.solve("measured", posed)) <= 1.2 * min(map(error, near))


def test_curves_pass_through_their_measurements():
    first, second = np.array([16.0, 9, 4, 1, 0]), np.array([8.0, 0, 0])

    scaled, faint = curve_scaling.rescale(
        [(first, [1, 3], [90, 2.5]), (second, [1], [0])]
    )

    np.testing.assert_allclose(scaled, [160, 90, 4 * 5, 2.5, 0], rtol=0.02)
    # With nothing measured, a curve takes the others' ratio: 92.5 for 10.
    np.testing.assert_allclose(faint, [74, 0, 0], rtol=1e-6)
