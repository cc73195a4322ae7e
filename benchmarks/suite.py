"""Times every feature, at a usual size and at ten times that, beside its baseline.

python -m benchmarks.suite [FEATURE ...]

Each cell is a process of its own, on inputs that are made here. The Python column and
the baseline time just the job. The command's time includes its start-up.
"""

import argparse
import dataclasses
import json
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks import processes

Job = Callable[[], object]
BATCH = 64


@dataclasses.dataclass(frozen=True)
class Case:
    """A feature's inputs at one size, in a folder."""

    folder: pathlib.Path
    scale: int

    def path(self, name: str) -> str:
        """A file in the folder."""
        return str(self.folder / name)

    def model(self, name: str = "model") -> Any:
        """One of the stored models, compiled."""
        import keras

        model = keras.saving.load_model(self.path(f"{name}.keras"))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.01, 0.9), loss)
        return model

    def images(self) -> Any:
        """1,000 images for each unit of scale, and labels."""
        import numpy as np

        x = np.load(self.path("x.npy"))
        return x, np.arange(len(x)) % 10

    def write(self) -> None:
        """Makes the inputs."""
        import keras
        import numpy as np

        from benchmarks import families
        from unitprune.experiments import train
        from unitprune.models import model_load

        keras.utils.set_random_seed(0)
        model_load.get_model("small_conv").save(self.path("model.keras"))
        families.chain(150 * self.scale).save(self.path("chain.keras"))
        np.save(
            self.path("x.npy"),
            np.random.randn(1000 * self.scale, 32, 32, 3).astype("float32"),
        )
        train.train_model(
            "digits",
            epochs=2,
            outdir=self.path("run"),
            model_options={"model_arch_name": "digits_conv"},
        )


def inspect(case: Case, side: str) -> Job | list[str]:
    """150 layers: `analyze` and `remove_units`; a clone with one call."""
    if side == "command":
        return ["inspect", case.path("chain.keras")]
    from benchmarks import families

    ours, clone = families.jobs(case.model("chain"))
    return ours if side == "python" else clone


def prune(case: Case, side: str) -> Job | list[str]:
    """`small_conv`, 1,000 images; one `predict` over them."""
    count = 1000 * case.scale
    if side == "command":
        return _prune_command(case, "--keep_macs=0.5", f"--max_examples={count}")
    import unitprune

    model, (x, _) = case.model(), case.images()
    if side == "python":
        return lambda: unitprune.prune(model, x, keep_macs=0.5, max_examples=count)
    return lambda: model.predict(x, verbose=0)


def _prune_command(case: Case, *flags: str) -> list[str]:
    files = (
        f"--data={case.path('x.npy')}",
        f"--output={case.path('out.keras')}",
        "--overwrite",
    )
    return ["prune", case.path("model.keras"), *files, *flags]


def speedup(case: Case, side: str) -> Job | list[str]:
    """`small_conv` at batch 32; `keep_macs`."""
    size = 32 * case.scale
    if side == "command":
        return _prune_command(
            case, "--speedup=1.5", f"--batch_size={size}", "--max_examples=1000"
        )
    import unitprune

    model, (x, _) = case.model(), case.images()
    budget: Any = {"speedup": 1.5} if side == "python" else {"keep_macs": 0.5}
    return lambda: unitprune.prune(
        model, x, batch_size=size, max_examples=1000, **budget
    )


def finetune(case: Case, side: str) -> Job | list[str]:
    """3 epochs of 1,000 images; `fit` of the full model. The command prunes too."""
    if side == "command":
        return _prune_command(
            case, "--keep_macs=0.5", "--max_examples=200", "--finetune_epochs=3"
        )
    import unitprune

    model, (x, y) = case.model(), case.images()
    if side == "baseline":
        return lambda: model.fit(x, y, BATCH, 3, verbose=0)
    result = unitprune.prune(model, x[:200], keep_macs=0.5)
    return lambda: unitprune.finetune(result, (x, y))


def export(case: Case, side: str) -> Job | list[str]:
    """150 layers to LiteRT, checked; Keras's exporter alone."""
    path = case.path("out.tflite")
    if side == "command":
        return ["export", case.path("chain.keras"), f"--output={path}", "--overwrite"]
    from unitprune import exporting

    model = case.model("chain")
    if side == "python":
        return lambda: exporting.export(model, path, overwrite=True)
    return lambda: model.export(path, "litert", verbose=False)


def _experiment(
    case: Case, side: str, command: str, function: str, **settings: Any
) -> Job | list[str]:
    outdir = tempfile.mkdtemp(dir=case.folder)
    if side == "command":
        flags = [f"--gin_binding={function}.{key}={x!r}" for key, x in settings.items()]
        model = [f"--gin_binding=get_model.load_path={case.path('run')!r}"] * (
            command == "train"
        )
        return [command, f"--outdir={outdir}", *flags, *model]
    import importlib

    run = getattr(importlib.import_module(f"unitprune.experiments.{command}"), function)
    model_options = {"load_path": case.path("run")} if command == "train" else None
    return lambda: run(outdir=outdir, model_options=model_options, **settings)


def _stock(case: Case, epochs: int = 0, passes: int = 0) -> Job:
    """So many epochs of `fit` on digits, and calls of `evaluate` on 1,000 of them."""
    from unitprune import data

    model, (train, _, subset, *_) = case.model("run/model"), data.get_datasets("digits")

    def run() -> None:
        model.fit(train, epochs=epochs, verbose=0)
        for _ in range(passes):
            model.evaluate(subset, verbose=0)

    return run


def train(case: Case, side: str) -> Job | list[str]:
    """10 epochs of digits; `fit`."""
    if side == "baseline":
        return _stock(case, 10 * case.scale)
    return _experiment(case, side, "train", "train_model", epochs=10 * case.scale)


def recipe(case: Case, side: str) -> Job | list[str]:
    """The same to 90% sparsity; `fit` with no pruning."""
    if side == "baseline":
        return _stock(case, 10 * case.scale)
    settings = {
        "recipe": "examples/sparse_90.yaml",
        "recipe_variables": {"epochs": 10 * case.scale},
    }
    return _experiment(case, side, "train", "train_model", **settings)


def sweep(case: Case, side: str) -> Job | list[str]:
    """`eval_layer` at 6 points of `dense_1`, 2 methods; an `evaluate` for each."""
    if side == "baseline":
        return _stock(case, passes=12 * case.scale)
    settings = {
        "l_name": "dense_1",
        "n_exps": 6 * case.scale,
        "max_pruning_fraction": 0.9,
    }
    methods = {"pruning_methods": [("abs_mrs", True), ("norm", False)], "val_size": 400}
    source = {"model_dir": case.path("run")}
    return _experiment(
        case,
        side,
        "eval_layer",
        "prune_layer_and_eval",
        **source,
        **settings,
        **methods,
    )


def schedule(case: Case, side: str) -> Job | list[str]:
    """`prune_all_layers` by half, 5 epochs; `fit` with no pruning."""
    if side == "baseline":
        return _stock(case, 5 * case.scale)
    settings = {
        "pruning_schedule": [("all", 0.5)],
        "epochs": 5 * case.scale,
        "log_interval": 1000,
    }
    function = "prune_and_finetune_model"
    return _experiment(
        case, side, "prune_all_layers", function, model_dir=case.path("run"), **settings
    )


def global_prune(case: Case, side: str) -> Job | list[str]:
    """5 units, an epoch after each; `fit` with no pruning."""
    if side == "baseline":
        return _stock(case, 5 * case.scale)
    settings = {
        "n_units_target": 5 * case.scale,
        "n_finetune": 45,
        "log_interval": 1000,
    }
    function = "prune_and_finetune_model"
    return _experiment(
        case, side, "global_prune", function, model_dir=case.path("run"), **settings
    )


def compare(case: Case, side: str) -> Job | list[str]:
    """3 pruned models; an `evaluate` for each."""
    if side == "baseline":
        return _stock(case, passes=3 * case.scale)
    budgets = [0.3 + 0.05 * index for index in range(case.scale)]
    settings = {"scorers": ["reconstruction"], "budgets": budgets, "seeds": [8]}
    return _experiment(
        case, side, "compare", "compare_methods", model_dir=case.path("run"), **settings
    )


def amc(case: Case, side: str) -> Job | list[str]:
    """20 episodes; an `evaluate` for each."""
    if side == "baseline":
        return _stock(case, passes=20 * case.scale)
    settings = {
        "model_dir": case.path("run"),
        "target_density": 0.5,
        "episodes": 20 * case.scale,
    }
    return _experiment(case, side, "amc", "search_widths", **settings)


FEATURES = {
    f.__name__: f
    for f in (
        inspect,
        prune,
        speedup,
        finetune,
        export,
        train,
        recipe,
        sweep,
        schedule,
        global_prune,
        compare,
        amc,
    )
}


def cell(name: str, case: Case, side: str) -> str:
    """The seconds and the peak memory of one side."""
    if side == "command":
        usage = processes.measure(["-m", "unitprune", *FEATURES[name](case, side)])
        return f"{usage.seconds:.1f} ({usage.peak_gb:.1f})"
    inside = json.dumps([name, str(case.folder), case.scale, side])
    usage = processes.measure(["-m", __spec__.name, f"--inside={inside}"])
    return f"{float(usage.output.split()[-1]):.1f} ({usage.peak_gb:.1f})"


def main() -> None:
    """Prints the table: seconds, with peak gigabytes in brackets."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        name, folder, scale, side = json.loads(args.inside)
        case = Case(pathlib.Path(folder), scale)
        job = FEATURES[name](case, side) if name else case.write
        start = time.perf_counter()
        job()
        return print(f"\n{time.perf_counter() - start}")
    with tempfile.TemporaryDirectory() as usual, tempfile.TemporaryDirectory() as large:
        cases = Case(pathlib.Path(usual), 1), Case(pathlib.Path(large), 10)
        for case in cases:
            cell("", case, "python")
        for name in args.features:
            cells = [
                cell(name, c, side)
                for c in cases
                for side in ("python", "command", "baseline")
            ]
            print(
                f"| {name} | {FEATURES[name].__doc__} | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
