import keras
import pytest
from keras import layers

from tests import zoo
from tests.recipes.helpers import gm
from unitprune.recipes.runtime import selectors


def chosen(model, entry):
    return [p.path for p in selectors.select(selectors.parameters(model), entry)]


def block(name, inner):
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(4, name=inner)(inputs), name=name)


@pytest.fixture
def model():
    return zoo.chain(
        (4,),
        layers.Dense(4, name="conv1"),
        block("block", "conv1"),
        block("head", "fc"),
    )


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (r"re:(?!head).*\.weight", ["conv1/kernel", "block/conv1/kernel"]),
        (r"re:(?!head\.).*kernel", ["conv1/kernel", "block/conv1/kernel"]),
        (r"re:(?!head/).*kernel", ["conv1/kernel", "block/conv1/kernel"]),
        (r"re:conv1\.weight", ["conv1/kernel"]),
        (r"re:head.*(kernel|bias)", ["head/fc/kernel", "head/fc/bias"]),
        ("conv1.weight", ["conv1/kernel"]),
        ("conv1/kernel", ["conv1/kernel"]),
        ("block.conv1.weight", ["block/conv1/kernel"]),
        ("fc.weight", ["head/fc/kernel"]),
    ],
)
def test_selectors_match_whole_names(model, entry, expected):
    assert chosen(model, entry) == expected


def test_each_logged_name_means_one_parameter(model):
    for parameter in selectors.parameters(model):
        assert chosen(model, parameter.name) == [parameter.path]


def test_an_ambiguous_end_of_a_name_is_refused():
    model = zoo.chain((4,), block("one", "fc"), block("two", "fc"))

    with pytest.raises(ValueError, match=r"could mean .*one\.fc\.weight.*two\.fc\."):
        chosen(model, "fc.weight")


@pytest.mark.parametrize("entry", ["re:.*weight", "a.weight"])
def test_both_kernels_of_a_recurrent_layer_are_weights(entry):
    model = zoo.chain((3, 2), layers.LSTM(4, name="a"))

    assert chosen(model, entry) == [
        "a/lstm_cell/kernel",
        "a/lstm_cell/recurrent_kernel",
    ]


def test_no_expression_hangs(monkeypatch):
    monkeypatch.setattr(selectors, "_MATCH_SECONDS", 0.05)
    model = zoo.chain((4,), layers.Dense(4, name="a" * 46))

    with pytest.raises(ValueError, match=r"matches nothing|takes too long"):
        chosen(model, r"re:(\w+_?)+\.weights")
    with pytest.raises(ValueError, match="takes too long to match 'aaa"):
        chosen(model, r"re:(a|a|aa)+\1$")
    with pytest.raises(ValueError, match="too many repeats"):
        gm(params=["re:((a{999}){999}){999}"])
    with pytest.raises(ValueError, match="is no regular expression"):
        chosen(model, "re:(")
