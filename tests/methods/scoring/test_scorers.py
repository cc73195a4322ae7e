import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import unitprune
from tests import zoo
from unitprune import pruner
from unitprune.graph.execution.network import Network
from unitprune.graph.groups import discovery
from unitprune.methods.scoring import registry, scorers
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics


def linear_loss(gradient, output):
    """Its gradient at the output is the label."""
    return keras.ops.sum(gradient * output, axis=tuple(range(1, len(output.shape))))


def assert_scores(scores, layer="a", **expected):
    for method, values in expected.items():
        np.testing.assert_allclose(
            scores[method][layer], values, atol=1e-5, err_msg=method
        )


def test_norm_score():
    kernel = np.array([[1, -2, 0], [3, 2, -1]], "float32")

    np.testing.assert_allclose(pruner.norm_score(kernel), [5, 4, 0.5])
    np.testing.assert_allclose(pruner.norm_score(kernel, order=1), [2, 2, 0.5])


def test_random_score_is_fresh_and_seeded():
    def draw_twice():
        keras.utils.set_random_seed(3)
        return [pruner.random_score(np.zeros((2, 50))) for _ in range(2)]

    first, second = draw_twice()

    assert first.shape == (50,) and first.min() >= 0 and first.max() < 1
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(draw_twice(), [first, second])


@pytest.mark.parametrize("chunk", [1, 2, 3, 4])
def test_taylor_terms_by_hand_at_any_chunk_size(chunk, monkeypatch):
    monkeypatch.setattr(Network, "chunk_size", lambda self, **_: chunk)
    a = np.array([[1, 4, 0], [3, 4, 2], [5, 4, 0], [7, 4, 6]], "float32")
    g = np.array([[1, 1, 2], [-1, 2, 1], [2, 1, -1], [-1, 0, 1]], "float32")
    model = zoo.chain((3,), zoo.dense(np.eye(3), name="a"), zoo.dense(np.eye(3)))
    data = tf.data.Dataset.from_tensor_slices((a, g)).batch(5 - chunk)

    scores, means, norms = pruner.get_pruning_measurements(
        model, data, "a", linear_loss
    )

    np.testing.assert_allclose(means["a"], [4, 4, 2])
    np.testing.assert_allclose(norms["a"], [21, 16, 10])
    assert_scores(scores, rs=[-0.25, -4, -2], abs_rs=[5.25, 4, 2])
    assert_scores(scores, mrs=[0.75, 0, -0.5], abs_mrs=[2.25, 0, 2.5])


def test_positions_are_averaged_before_the_absolute_value():
    a, g = (np.reshape(x, (2, 2, 1)) for x in ([[1, 3], [2, 6]], [[2, -1], [1, 1]]))
    model = zoo.chain((2, 1), zoo.dense([[1]], name="a"), zoo.dense([[1]]))

    scores, means, _ = pruner.get_pruning_measurements(model, (a, g), "a", linear_loss)

    assert means["a"] == pytest.approx([3])
    assert_scores(scores, rs=[-1.75], abs_rs=[2.25], mrs=[0.5], abs_mrs=[1.5])


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        list,
        lambda: [layers.Softmax()],
        lambda: [layers.Activation("softmax"), layers.Flatten()],
        lambda: [layers.Activation("log_softmax")],
        lambda: [layers.Lambda(lambda x: keras.ops.exp(keras.ops.log_softmax(x)))],
    ],
)
def test_cross_entropy_is_right_for_logits_and_probabilities(ending, one_hot):
    parts = zoo.dense(np.eye(2), name="a"), zoo.dense([[1, -1], [0, 2]]), *ending()
    data = np.array([[2, 1], [0, 1]]), np.eye(2) if one_hot else np.array([0, 1])

    scores, _, _ = pruner.get_pruning_measurements(zoo.chain((2,), *parts), data, "a")

    t = 0.238406
    assert_scores(scores, rs=[t, 0], mrs=[t, 0], abs_mrs=[t, 0], abs_rs=[t, t])


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_one_output_is_a_binary_classifier(activation):
    parts = (
        zoo.dense(np.eye(2), name="a"),
        zoo.dense([[1], [-1]], activation=activation),
    )
    data = np.array([[2, 2]]), np.array([1])

    scores, _, _ = pruner.get_pruning_measurements(zoo.chain((2,), *parts), data, "a")

    assert_scores(scores, rs=[1, -1])  # The gradient at the logit is 0.5 - 1.


@pytest.mark.parametrize(
    "loss", ["mse", keras.losses.MeanSquaredError(reduction="sum")]
)
def test_the_compiled_loss_is_used(loss):
    model = zoo.chain((2,), zoo.dense(np.eye(2), name="a"), zoo.dense([[1], [2]]))
    data = np.array([[1, 1], [1, 1]]), np.array([5.5, 5.5])
    model.compile("sgd", "mae")
    assert_scores(pruner.get_pruning_measurements(model, data, "a")[0], rs=[1, 2])
    model.compile("sgd", loss)

    scores, _, _ = pruner.get_pruning_measurements(model, data, "a")

    assert_scores(scores, rs=[5, 10])


def test_several_outputs_add_their_weighted_losses():
    inputs = keras.Input((1,))
    hidden = zoo.dense([[1, 1]], name="a")(inputs)
    outputs = [
        zoo.dense(k, name=n)(hidden) for n, k in (("q", [[1], [0]]), ("p", [[0], [1]]))
    ]
    model = keras.Model(inputs, outputs)
    model.compile("sgd", {"p": "mse", "q": "mae"}, loss_weights={"p": 3.0, "q": 1.0})
    data = np.ones((1, 1)), {"p": np.array([0.0]), "q": np.array([5.0])}

    assert_scores(pruner.get_pruning_measurements(model, data, "a")[0], rs=[1, -6])


@pytest.mark.parametrize(
    ("layer", "taps"), [("inner_0", ["inner_0"]), ("a", ["stem", "sum_0", "sum_1"])]
)
def test_taylor_scores_agree_with_finite_differences(layer, taps):
    model = zoo.residual()
    x, y = zoo.batch(model)
    scores, means, _ = pruner.get_pruning_measurements(model, (x, y), layer)
    means = dict(zip(taps, np.atleast_2d(means[layer]), strict=True))

    def losses(step, to_mean):
        def call(op, *args, **kwargs):
            a = op(*args, **kwargs)
            return a - (a - means[op.name] * to_mean) * step if op.name in taps else a

        moved = keras.models.clone_model(
            model, clone_function=lambda op: op, call_function=call
        )
        return keras.losses.sparse_categorical_crossentropy(y, moved(x), True).numpy()

    for unit, step in enumerate(np.eye(len(scores["rs"][layer])) * 3e-3):
        for method, to_mean in (("rs", 0), ("mrs", 1)):
            slopes = (losses(step, to_mean) - losses(-step, to_mean)) / 6e-3 / 36
            assert scores[method][layer][unit] == pytest.approx(slopes.mean(), abs=2e-5)
            assert scores[f"abs_{method}"][layer][unit] == pytest.approx(
                np.abs(slopes).mean(), abs=2e-5
            )


def test_measuring_is_stateless_and_ignores_batching():
    model = zoo.convnet()
    x, y = zoo.batch(model)
    weights = model.get_weights()

    whole = pruner.get_pruning_measurements(model, (x, y), "all")
    batched = tf.data.Dataset.from_tensor_slices((x, y)).batch(5)

    np.testing.assert_equal(
        pruner.get_pruning_measurements(model, batched, "all"), whole
    )
    np.testing.assert_equal(model.get_weights(), weights)
    assert list(whole[0]) == pruner.ALL_SCORING_FUNCTIONS and not unitprune.masks(model)


def test_norm_sums_over_coupled_kernels():
    model = zoo.residual()

    scores, _, _ = pruner.get_pruning_measurements(model, zoo.batch(model), "a")

    kernels = [
        model.get_layer(name).kernel.numpy() for name in ("a", "outer_0", "outer_1")
    ]
    assert_scores(scores, norm=sum(np.square(k).mean((0, 1, 2)) for k in kernels))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: x, "needs labels"),
        (lambda x, y: (x, y + 3), "class numbers from 0 to 2"),
        (lambda x, y: (x * np.nan, y), "not finite"),
    ],
)
def test_bad_scoring_data(change, message):
    model = zoo.mlp()

    with pytest.raises(ValueError, match=message):
        pruner.get_pruning_measurements(model, change(*zoo.batch(model)), "a")


def test_scores_that_are_all_zero_raise():
    model = zoo.chain((2,), layers.Dense(3, name="a"), zoo.dense(np.zeros((3, 2))))

    with pytest.raises(ValueError, match="Every Taylor score of a is zero"):
        pruner.get_pruning_measurements(model, zoo.batch(model), "a")


def test_a_users_scorer_gets_the_statistics_and_binds_in_gin():
    seen = {}

    @unitprune.register_scorer
    def weighted_variance(stats):
        seen.update(variance=stats.variance, outgoing=stats.outgoing)
        return stats.variance * np.square(stats.outgoing).sum(axis=1)

    kernel = np.arange(8).reshape(8, 1)
    model = zoo.chain(
        (2, 4), zoo.dense(np.eye(4), name="a"), layers.Flatten(), zoo.dense(kernel)
    )
    x = zoo.batch(model)[0] * [9, 1, 0.01, 1]
    gin.parse_config("UnitPruner.pruning_method = @weighted_variance")
    unit_pruner = pruner.UnitPruner(model, x)

    unit_pruner.prune_layer("a", pruning_count=1)

    assert unit_pruner.plan.keep == {"a": (0, 1, 3)}
    np.testing.assert_allclose(seen["variance"], x.var((0, 1)), rtol=1e-5)
    assert seen["outgoing"].tolist() == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda stats: np.zeros(3), "each of the 8 units"),
        (lambda stats: np.full(8, np.nan), "NaN"),
        ("abs_mr", "Did you mean 'abs_mrs'"),
    ],
)
def test_bad_scorers(scorer, message):
    model = zoo.mlp()

    with pytest.raises(ValueError, match=message):
        pruner.UnitPruner(model, zoo.batch(model), scorer).prune_layer("a", 0.5)


BUILT_IN = [
    name for name, x in registry.SCORERS.items() if x.__module__ == scorers.__name__
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_contract_of_every_scorer(name):
    """Scores follow their units, ignore the batching, and leave the model as it is."""
    norm = keras.layers.BatchNormalization()
    model = zoo.randomized(
        zoo.chain(
            (4,),
            keras.layers.Dense(6, name="a"),
            norm,
            keras.layers.ReLU(),
            keras.layers.Dense(3),
        )
    )
    (x, y), weights = zoo.batch(model, 60), model.get_weights()

    def scores(data):
        structure, examples = discovery.open_model(model, data)
        group = structure.by_name["a"]
        statistics = Statistics(Collector(structure, examples), [group], 0)
        return registry.score(registry.find_scorer(name), statistics, group)

    whole, batched = scores((x, y)), scores([(x[:7], y[:7]), (x[7:], y[7:])])
    np.testing.assert_equal(model.get_weights(), weights)
    order = np.array([3, 0, 5, 1, 4, 2])
    *own, kernel, bias = weights
    model.set_weights([*(each[..., order] for each in own), kernel[order], bias])
    shuffled = scores((x, y))

    assert len(BUILT_IN) == 15 and len(np.unique(whole)) > 3
    np.testing.assert_allclose(batched, whole, rtol=1e-4)
    np.testing.assert_allclose(
        shuffled, whole if name == "rand" else whole[order], 1e-3
    )
