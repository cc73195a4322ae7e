import gin
import keras
import numpy as np
import pytest

import unitprune
from tests import zoo
from unitprune.experiments import global_prune
from unitprune.graph.groups import discovery
from unitprune.models import applications, arch, model_defs, model_load


@pytest.fixture
def weightless():
    """Large models' shapes, without the time and memory of their weights."""
    with keras.StatelessScope(initialize_variables=False):
        yield


def test_entries_expand_in_order():
    entries = [
        ["C", 4, (3, 1), {"strides": 2}],
        ["MP", 2, 1],
        ["DO", 0.1],
        ["GA"],
        ["D", 5],
        ["O", 2],
    ]

    model = arch.generic_convnet(entries, use_batchnorm=True, use_dropout=True)

    assert " ".join(layer.name for layer in model.layers[1:]) == (
        "conv_1 conv_1_bn conv_1_a conv_1_dr maxpool_1 dropout_1 gap_1 "
        "dense_1 dense_1_bn dense_1_a dense_1_dr output_1"
    )
    assert model.get_layer("conv_1").output.shape == (None, 15, 16, 4)
    assert model.get_layer("conv_1_bn").gamma is None
    assert model.get_layer("output_1").activation is keras.activations.linear


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "non-empty"),
        (["F"], "must be a list"),
        ([["X"]], "Unknown kind"),
        ([["C", 4, 3]], "'C', units, kernel, conv_kwargs"),
        ([["D", 0]], "`units` to be a positive"),
        ([["MP", (1, 2, 3), 1]], "`pool`"),
        ([["DO", 1.0]], "`rate`"),
        ([["O", 2], ["D", 2]], "must come last"),
        ([["C", 4, 33, {}]], "'conv_1' .* does not fit"),
    ],
)
def test_bad_archs(entries, message):
    with pytest.raises(ValueError, match=message):
        arch.generic_convnet(entries)


@pytest.mark.parametrize("name", model_defs.ARCHS)
def test_every_named_arch_builds(name, weightless):
    large = name.endswith(("convend", "imagenet"))

    model = model_load.get_model(name, "cub200" if large else "cifar10")

    assert (model.name, model.output.shape) == (name, (None, 200 if large else 10))


@pytest.mark.parametrize(
    ("name", "dataset", "params"),
    [
        (None, "cifar10", 1216 + 12832 + 205056 + 2570),
        ("small_conv", "cifar10", 2432 + 18496 + 73856 + 262656 + 65664 + 1290),
        ("vgg_16", "imagenet_vgg", 138_357_544),
        ("vgg_16_convend", "imagenet", 138_357_544),
        ("vgg_19", "imagenet", 143_667_240),
        ("vgg_11", "imagenet", 132_863_336),
        ("plain_20", "cifar10", 269_722 + 2 * 688),
        ("resnet_20", "cifar10", 272_474 + 2 * 784),
        ("resnet_56", "cifar10", 855_770 + 2 * 2128),
    ],
)
def test_parameter_counts(name, dataset, params, weightless):
    assert model_load.get_model(name, dataset).count_params() == params


def test_strides_of_the_morcos_models():
    def strides(name):
        return [
            e[3].get("strides", 1) for e in getattr(model_defs, name) if e[0] == "C"
        ]

    assert strides("morcos_conv") == [1, 1, 2, 1, 1, 2, 1, 1, 2, 1, 1]
    assert strides("morcos_convfc") == [1, 2, 1, 2, 1, 2, 1]


def test_vgg16_mflops_per_unit(weightless):
    structure, _ = discovery.open_model(
        model_load.get_model("vgg_16", "imagenet"), None
    )

    found = list(global_prune.mflops_per_unit(structure).values())

    expected = [
        2.71,
        57.8,
        14.45,
        28.9,
        7.23,
        14.5,
        14.5,
        3.61,
        7.2,
        7.2,
        1.8,
        1.8,
        1.8,
    ]
    assert found == pytest.approx(expected, rel=0.005)


def test_an_application_returns_logits_and_shrinks():
    model = model_load.get_model("MobileNetV3Small")

    assert (model.name, model.output.shape) == ("MobileNetV3Small", (None, 10))
    assert not np.allclose(zoo.predict(model, zoo.batch(model, 2)[0]).sum(-1), 1)
    group = next(g for g in unitprune.analyze(model).groups if not g.locked)
    small = unitprune.remove_units(model, {group.name: [0]})
    assert small.get_layer(group.name).filters == group.width - 1


def test_a_bound_arch_gets_an_output_for_the_dataset():
    gin.parse_config("generic_convnet.model_arch = [['F'], ['D', 3]]")

    assert model_load.get_model(dataset_name="digits").count_params() == 65 * 3 + 4 * 10


@pytest.mark.parametrize("classes", [1000, 200])
def test_vgg16_weights_are_copied_in_order(monkeypatch, classes):
    def narrow(names, outputs):
        convs = [zoo.conv(2, name) for name in names[:13]]
        widths = zip(names[13:], (3, 3, outputs), strict=True)
        denses = [keras.layers.Dense(width, name=name) for name, width in widths]
        return zoo.chain((1, 1, 2), *convs, *denses)

    source = narrow(
        [*(f"block{i}" for i in range(13)), "fc1", "fc2", "predictions"], 1000
    )
    model = narrow(
        [*(f"conv_{i + 1}" for i in range(13)), "dense_1", "dense_2", "output_1"],
        classes,
    )
    monkeypatch.setattr(keras.applications, "VGG16", lambda weights: source)

    applications.copy_vgg16(model, "imagenet")

    copied = None if classes == 1000 else -2
    np.testing.assert_equal(model.get_weights()[:copied], source.get_weights()[:copied])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_arch_name": "smallconv"}, "Did you mean 'small_conv'"),
        ({"dataset_name": "svhn"}, "Unknown dataset"),
        ({"model_arch_name": "small_conv", "dataset_name": "digits"}, "does not fit"),
        ({"model_arch_name": "vgg_16", "vgg16_weights": "imagenet"}, "size 224"),
        ({"load_path": "run", "vgg16_weights": "imagenet"}, "Both a stored model"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        model_load.get_model(**options)


def test_efficientnet_takes_the_datasets_images_as_they_are(weightless):
    layers = model_load.get_model("EfficientNetB0").layers

    assert [layer.name for layer in layers[1:3]] == ["stem_conv_pad", "stem_conv"]
    assert layers[1].input is layers[0].output
