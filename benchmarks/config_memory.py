"""Runs every shipped config for a few steps on stand-in data, and gives its memory.

python -m benchmarks.config_memory

The stand-ins are random images and random VGG16 weights, so nothing is downloaded.
The CIFAR-10 stand-in is large enough to fill each config's subsets.
"""

import pathlib
import sys
import tempfile
from typing import Any

from benchmarks import processes
from unitprune.reports import tables

TRAIN, SWEEP, TUNE = "train_model", "prune_layer_and_eval", "prune_and_finetune_model"
BRIEF = {
    "compare_methods.budgets": [0.5],
    "compare_methods.seeds": [8],
    "compare_methods.repairs": ["mean"],
}


def runs(root: pathlib.Path) -> list[tuple[str, str, dict[str, Any]]]:
    """For each run, its folder, its config and the bindings that shorten it."""
    short = {f"{TRAIN}.epochs": 1}
    weights = {"get_model.vgg16_weights": str(root / "vgg16.weights.h5")}
    small, vgg = str(root / "small"), str(root / "vgg")
    few = {"get_datasets.data_dir": str(root / "few")}
    return [
        ("small", "train_small_conv", short),
        ("a", "train_default", short),
        (
            "b",
            "eval_layer_small_conv",
            {f"{SWEEP}.model_dir": small, f"{SWEEP}.n_exps": 3},
        ),
        (
            "c",
            "prune_all_layers_small_conv",
            {f"{TUNE}.model_dir": small, f"{TUNE}.n_finetune": 2, f"{TUNE}.epochs": 1},
        ),
        (
            "d",
            "global_prune_small_conv",
            {f"{TUNE}.model_dir": small, f"{TUNE}.n_units_target": 3},
        ),
        (
            "vgg",
            "train_default",
            {**short, **few, "get_model.model_arch_name": "vgg_16"},
        ),
        ("e", "eval_layer_default", {f"{SWEEP}.model_dir": vgg, f"{SWEEP}.n_exps": 1}),
        (
            "f",
            "prune_all_layers_default",
            {f"{TUNE}.model_dir": vgg, f"{TUNE}.epochs": 1, **few},
        ),
        ("i", "compare_small_conv", {"compare_methods.model_dir": small, **BRIEF}),
        (
            "res",
            "train_default",
            {**short, **few, "get_model.model_arch_name": "resnet_20"},
        ),
        (
            "j",
            "compare_default",
            {"compare_methods.model_dir": str(root / "res"), **BRIEF},
        ),
        ("g", "train_cub200", {**short, **weights}),
        ("h", "global_prune_default", {f"{TUNE}.n_units_target": 2, **weights}),
    ]


def write_stand_ins(root: pathlib.Path) -> None:
    """Writes two TFDS folders and a weights file."""
    import keras

    from tests import stand_ins

    stand_ins.write_tfds(root / "many", (2000, 2000), (64, 32))
    stand_ins.write_tfds(root / "few", (640, 200))
    keras.applications.VGG16(weights=None).save_weights(root / "vgg16.weights.h5")


def main() -> None:
    if len(sys.argv) > 1:
        return write_stand_ins(pathlib.Path(sys.argv[1]))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder)
        # In a process of its own, since a child's peak starts at its parent's.
        processes.measure(["-m", __spec__.name, root])
        for name, config, bindings in runs(root):
            command = (
                config.removesuffix("_small_conv")
                .rsplit("_default")[0]
                .removesuffix("_cub200")
            )
            bindings = {"get_datasets.data_dir": str(root / "many"), **bindings}
            usage = processes.measure(
                processes.unitprune(command, root / name, config, bindings)
            )
            title = f"{config} {bindings.get('get_model.model_arch_name', '')}"
            rows.append([title, f"{usage.seconds:.0f}", f"{usage.peak_gb:.1f}"])
    print(tables.table(["Config", "Seconds", "Peak GB"], rows))


if __name__ == "__main__":
    main()
