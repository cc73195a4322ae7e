"""Cuts a quarter of every group in each `keras.applications` family, and times cuts."""

import argparse
import collections
import pathlib
import tempfile
from collections.abc import Callable

import keras
import numpy as np

import unitprune
from tests import zoo
from unitprune.graph.groups import costs, discovery
from unitprune.methods.evaluation import timing

FAMILIES = """VGG16 ResNet50 ResNet50V2 DenseNet121 InceptionV3 InceptionResNetV2
    Xception MobileNet MobileNetV2 MobileNetV3Small EfficientNetB0 EfficientNetV2B0
    NASNetMobile ConvNeXtTiny"""


def application(name: str, size: int | None = None) -> keras.Model:
    """With random weights, biases and batch-norm statistics."""
    keras.utils.set_random_seed(0)
    shape = size and (size, size, 3)
    options = {"weights": None, "input_shape": shape, "classifier_activation": None}
    return zoo.randomized(getattr(keras.applications, name)(**options))


def quarter(model: keras.Model, data: object = None) -> dict[str, list[int]]:
    """A random quarter of the units of every group that is not locked."""
    structure, rng = discovery.open_model(model, data)[0], np.random.default_rng(0)
    found = {}
    for group in (group for group in structure.groups if not group.locked):
        gone = group.start + rng.permutation(group.width)[: group.width // 4]
        found[group.name] = np.flatnonzero(
            np.isin(structure.layer_units(group.name)[1], gone)
        )
    return found


def shrinking_share(
    model: keras.Model, small: keras.Model, data: object = None
) -> float:
    """The share of the MACs that lies in layers that became cheaper."""
    wide, narrow = (discovery.open_model(each, data)[0] for each in (model, small))
    after = collections.defaultdict[str, list[int]](list)
    for node in narrow.network.nodes:
        after[node.path].append(costs.node_macs(narrow, node, narrow.keep_all()) or 0)
    pairs = [
        (before, after[node.path].pop(0))
        for node in wide.network.nodes
        if (before := costs.node_macs(wide, node, wide.keep_all())) and after[node.path]
    ]
    macs = np.array(pairs)
    return float(
        macs[macs[:, 1] < macs[:, 0], 0].sum() / costs.macs(wide, wide.keep_all())
    )


def family(name: str) -> None:
    """Prints a row of the table, once the result has trained, saved and reloaded."""
    model = application(name, 224 if name.startswith(("Mobile", "Efficient")) else None)
    small = unitprune.remove_units(model, quarter(model))
    x, y = zoo.batch(model, 2)
    before, after = map(unitprune.analyze, (model, small))
    share = shrinking_share(model, small)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    small.compile(keras.optimizers.SGD(1e-6), loss, run_eagerly=True)
    assert np.isfinite(small.train_on_batch(x, y))
    with tempfile.TemporaryDirectory() as folder:
        small.save(path := pathlib.Path(folder, "small.keras"))
        np.testing.assert_allclose(
            keras.saving.load_model(path, compile=False)(x), small(x), 1e-4
        )
    free = [group for group in before.groups if not group.locked]
    print(
        f"| {name} | {len(free)} | {sum(not g.maskable for g in free)} | {share:.1%} | "
        f"{after.macs / before.macs:.2f} | {after.params / before.params:.2f} |",
        flush=True,
    )


def jobs(model: keras.Model) -> tuple[Callable[[], None], Callable[[], None]]:
    """`analyze` with `remove_units`, and a clone with one call."""
    units, x = quarter(model), zoo.batch(model, 1)[0]

    def ours() -> None:
        unitprune.analyze(model)
        unitprune.remove_units(model, units)

    def clone() -> None:
        copy = keras.models.clone_model(model)
        copy.set_weights(model.get_weights())
        copy(x)

    return ours, clone


def speed(model: keras.Model) -> tuple[float, float]:
    """The median seconds of those two, in turns."""
    return tuple(np.median(timing.take_turns(jobs(model), 3, 0), axis=0))


def chain(layers: int) -> keras.Model:
    """A residual chain of about so many layers."""
    x = inputs = keras.Input((8,))
    x = keras.layers.Dense(8)(x)
    for _ in range(layers // 3):
        y = keras.layers.Dense(8, kernel_initializer="random_normal")(
            keras.layers.Dense(8, "tanh")(x)
        )
        x = keras.layers.Add()([x, y])
    return keras.Model(inputs, keras.layers.Dense(2)(x))


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FAMILIES.split(), "speed"])
    for name in parser.parse_args().names:
        if name != "speed":
            family(name)
            continue
        for each in ("ResNet50", "DenseNet201", "NASNetMobile"):
            ours, clone = speed(application(each))
            print(
                f"{each}: {ours:.1f} s, {ours / clone:.2f} times a clone's", flush=True
            )
        short, long = (speed(chain(layers))[0] for layers in (150, 1500))
        print(f"1,500 layers: {long:.1f} s, {long / short:.1f} times 150 layers'")


if __name__ == "__main__":
    main()
