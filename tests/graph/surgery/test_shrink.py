import sys

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import unitprune
from tests import stand_ins, zoo
from unitprune.graph.groups.flow import Role
from unitprune.graph.groups.rules import registry
from unitprune.graph.surgery import rebuild
from unitprune.graph.surgery.verify import ShrinkError


def test_the_right_rows_and_columns_go():
    model = zoo.chain(
        (2,),
        zoo.dense([[1, 2, 3], [4, 5, 6]], [7, 8, 9], "a"),
        zoo.dense([[1], [2], [3]], [4]),
    )
    before = model.get_weights()

    small = unitprune.remove_units(model, {"a": [1]})

    expected = [[[1, 3], [4, 6]], [7, 9], [[1], [3]], [4]]
    assert [w.tolist() for w in small.get_weights()] == expected
    np.testing.assert_equal(model.get_weights(), before)
    assert not {id(w) for w in small.weights} & {id(w) for w in model.weights}


def test_coupled_layers_follow():
    small = unitprune.remove_units(zoo.residual(), {"outer_1": [0], "a": [0, 3]})

    names = ("a", "outer_0", "outer_1", "inner_0")
    assert [small.get_layer(name).filters for name in names] == [3, 3, 3, 4]


def test_structure_and_settings_survive():
    model = zoo.nested()
    model.get_layer("inner").trainable = False
    model.get_layer("inner").get_layer("b").trainable = True

    small = unitprune.remove_units(model, {"block/a": [0], "b": [1, 2]})

    inner = small.get_layer("inner")
    assert [x.name for x in small.layers] == [x.name for x in model.layers]
    assert isinstance(inner.get_layer("block"), keras.Sequential)
    assert inner.get_layer("block").get_layer("a").kernel.shape == (3, 3, 3, 3)
    assert [w.trainable for w in small.weights] == [w.trainable for w in model.weights]
    calls = {x["name"]: x["inbound_nodes"] for x in small.get_config()["layers"]}
    assert calls["inner"][0]["kwargs"]["training"] is False


def test_open_sizes_named_ends_and_token_inputs():
    image = keras.Input((None, None, 2), name="image")
    tokens = keras.Input((5,), dtype="int32", name="tokens")
    seen = layers.GlobalAveragePooling2D()(zoo.conv(4, "a", activation="tanh")(image))
    read = layers.LSTM(3)(layers.Embedding(3, 4, mask_zero=True)(tokens))
    joined = seen + layers.Dense(4, name="b")(read)
    outputs = {
        "p": layers.Dense(2, name="p")(joined),
        "q": layers.Dense(1, name="q")(joined),
    }
    model = keras.Model({"tokens": tokens, "image": image}, outputs)
    x = {"image": np.ones((2, 6, 7, 2)), "tokens": np.array([[1, 2, 1, 0, 0]] * 2)}

    small = unitprune.remove_units(model, {"b": [2]}, data=x)

    for name in "pq":
        model.get_layer(name).kernel.assign(
            model.get_layer(name).kernel * [[1], [1], [0], [1]]
        )
        np.testing.assert_allclose(small(x)[name], model(x)[name], atol=1e-6)
    assert small.input["image"].shape == (None, None, None, 2)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_dtype_policies_survive(policy):
    parts = [
        layers.Dense(w, "tanh", name=n, dtype=policy) for n, w in (("a", 8), ("b", 3))
    ]

    small = unitprune.remove_units(zoo.chain((4,), *parts), {"a": [0]})

    assert small.get_layer("a").units == 7
    assert small.get_layer("a").dtype_policy.name == policy


@pytest.mark.parametrize("fused", [True, False])
def test_an_inexact_group_is_normalised_over_the_kept_units(fused):
    first = [zoo.dense(np.eye(3), name="a", activation="softmax" if fused else None)]
    first += [] if fused else [layers.Softmax()]
    model = zoo.chain((3,), *first, zoo.dense([[1], [10], [100]]))

    small = unitprune.remove_units(model, {"a": [0]})

    assert zoo.predict(small, np.zeros((1, 3))) == pytest.approx(55)
    with pytest.raises(ValueError, match="not the same as removing"):
        unitprune.UnitPruner(model, zoo.batch(model)).prune_layer("a", 0.5)


def test_unknown_layers_keep_their_state():
    normalize = layers.Normalization()
    normalize.adapt(np.random.default_rng(0).normal(5, 3, (50, 3)))
    scale = 3.0
    parts = normalize, layers.Lambda(lambda x: x * scale), layers.Dense(4, name="a")
    model = zoo.chain((3,), *parts, zoo.dense([[1], [0], [1], [1]]))
    x = zoo.batch(model)[0]

    small = unitprune.remove_units(model, {"a": [1]})

    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), atol=1e-5)


def test_the_result_loads_without_this_package(tmp_path):
    small = unitprune.remove_units(zoo.nested(), {"a": [1]})
    small.save(tmp_path / "small.keras")
    program = (
        "import sys; sys.modules['unitprune'] = None; import keras, numpy as np;"
        "print(float(keras.saving.load_model(sys.argv[1])(np.ones((1, 6, 6, 2)))[0, "
        "0]))"
    )

    done = stand_ins.execute([sys.executable, "-c", program, tmp_path / "small.keras"])

    expected = zoo.predict(small, np.ones((1, 6, 6, 2)))[0, 0]
    assert float(done.stdout) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({"a": range(8)}, "at least one must stay"),
        ({"a": [8]}, "integers from 0 to 7"),
        ({"a": [-1]}, "integers from 0 to 7"),
        ({"a": [True]}, "integers from 0 to 7"),
        ({"a": 3}, "a list of integers"),
        ({"out": [0]}, "they are a model output. Prunable layers: a, b"),
        ({"outt": [0]}, "Did you mean 'out'"),
        (["a"], "must map layer names"),
    ],
)
def test_bad_requests(units, message):
    with pytest.raises(ValueError, match=message):
        unitprune.remove_units(zoo.mlp(), units)


def test_the_check_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(
        registry._RULES,
        layers.UnitNormalization,
        lambda _, flow: flow.carry(Role.POINTWISE),
    )
    parts = (
        layers.Dense(4, name="a"),
        layers.UnitNormalization(name="mixer"),
        layers.Dense(2),
    )

    with pytest.raises(ShrinkError, match="differs from the original at layer 'mixer'"):
        unitprune.remove_units(zoo.chain((3,), *parts), {"a": [0]})


@pytest.mark.parametrize("bias", [0, -1000], ids=["live", "dead"])
def test_the_check_catches_wrong_slicing_even_behind_dead_units(monkeypatch, bias):
    def wrong(*args, **kwargs):
        rebuilt = right(*args, **kwargs)
        kernel = rebuilt.model.get_layer("b").kernel
        kernel.assign(kernel.numpy()[::-1])
        return rebuilt

    first = zoo.dense(np.eye(4), bias, "a", activation="relu")
    model, right = zoo.chain((4,), first, layers.Dense(2, name="b")), rebuild.rebuild
    assert unitprune.remove_units(model, {"a": [0]}).get_layer("a").units == 3
    monkeypatch.setattr(rebuild, "rebuild", wrong)

    with pytest.raises(ShrinkError, match="at layer 'b'"):
        unitprune.remove_units(model, {"a": [0]})


@pytest.mark.parametrize(("value", "message"), [(0, "is constant"), (np.nan, "NaN")])
def test_a_constant_or_non_finite_output_is_no_pass(value, message):
    model = zoo.chain(
        (3,), layers.Dense(4, name="a"), zoo.dense(np.full((4, 2), value))
    )

    with pytest.raises(ShrinkError, match=message):
        unitprune.remove_units(model, {"a": [0]})


_BETWEEN = [
    layers.BatchNormalization,
    layers.PReLU,
    lambda: layers.Activation("sigmoid"),
    lambda: layers.MaxPooling2D(2, 1, "same"),
    lambda: layers.Dropout(0.5),
]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_graphs_match_zeroed_consumer_rows(data):
    """Every hidden tensor has one width and loses the same units."""
    inputs = keras.Input((3, 3, 2))
    pool, consumers = [zoo.conv(4, "conv_0")(inputs)], []
    for step in data.draw(st.lists(st.integers(0, 7), min_size=2, max_size=8)):
        other = pool[data.draw(st.integers(0, len(pool) - 1))]
        if step < len(_BETWEEN):
            pool.append(_BETWEEN[step]()(pool[-1]))
        elif step == 5:
            pool.append(pool[-1] + other)
        else:
            consumers.append(zoo.conv(4, f"conv_{len(consumers) + 1}"))
            pool.append(consumers[-1](pool[-1]))
    out = layers.Dense(2)
    model = zoo.randomized(keras.Model(inputs, out(layers.Flatten()(pool[-1]))))
    gone = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True))

    names = [f"conv_{index}" for index in range(len(consumers) + 1)]
    small = unitprune.remove_units(model, dict.fromkeys(names, gone))

    for layer in (*consumers, out):
        live = ~np.isin(np.arange(layer.kernel.shape[-2]) % 4, gone)
        layer.kernel.assign(layer.kernel.numpy() * live[:, None])
    x = zoo.batch(model)[0]
    np.testing.assert_allclose(zoo.predict(small, x), zoo.predict(model, x), atol=1e-5)


def test_rounding_errors_that_a_deep_model_amplifies_are_no_mismatch():
    chaotic = keras.initializers.RandomNormal(stddev=1.0)
    hidden = [
        layers.Dense(33, "tanh", kernel_initializer=chaotic, name=f"d{i}")
        for i in range(40)
    ]
    model = zoo.chain((4,), *hidden, layers.Dense(2))

    small = unitprune.remove_units(model, {layer.name: [0, 7] for layer in hidden})

    assert small.get_layer("d39").kernel.shape == (31, 31)


def test_a_float64_layer_norm_passes_the_check():
    kinds = keras.layers.Dense, keras.layers.LayerNormalization, keras.layers.Dense
    wide, norm, last = (
        kind(*size, dtype="float64")
        for kind, size in zip(kinds, ([6], [], [2]), strict=True)
    )
    model = keras.Sequential([keras.Input((3,), dtype="float64"), wide, norm, last])
    x = zoo.batch(model)[0]

    small = unitprune.remove_units(model, {wide.name: [5]})

    kept = np.asarray(wide(x))[:, :5]
    kept = (kept - kept.mean(1, keepdims=True)) / (kept.var(1)[:, None] + 1e-3) ** 0.5
    np.testing.assert_allclose(small(x), kept @ last.kernel.numpy()[:5], atol=1e-5)
