"""A narrow model's step beside the masked model's, and `finetune`'s accuracy."""

import argparse
import time
from collections.abc import Callable

import keras
import numpy as np

import unitprune
from benchmarks.step_timer import StepTimer
from unitprune.experiments.common import setup
from unitprune.graph.groups.structure import Structure
from unitprune.graph.surgery import planning, rebuild, shrink
from unitprune.graph.surgery.edits import Edits
from unitprune.methods import masks
from unitprune.methods.evaluation import timing
from unitprune.training import narrowing
from unitprune.training.loop import Loop, supervised

STEPS, ROUNDS = 8, 15


def stepper(case: setup.Setup, structure: Structure) -> Callable[[], float]:
    """Times a step of our loop, with masks attached as in a schedule."""
    masks.attach(structure, (group for group in structure.groups if group.maskable))
    model, timer = structure.model, StepTimer()
    model.compile(keras.optimizers.SGD(1e-4, 0.9), jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    loop = Loop(model, supervised(case.collector.task), [timer])
    batches = case.datasets.training_batches(0).take(STEPS).cache()
    list(batches)

    def seconds() -> float:
        loop.run(batches, int(model.optimizer.iterations.numpy()) + STEPS, None)
        return timer.seconds()

    return seconds


def step_ratio(case: setup.Setup, keep: np.ndarray) -> float:
    """How many times as fast the narrow model's step is."""
    masked = shrink.copy(case.structure)
    masks.apply(masked, keep)
    fast = narrowing.fast_widths(masked, keep)
    sides = [
        stepper(case, x)
        for x in (masked, rebuild.rebuild(case.structure, Edits(fast)).structure)
    ]
    times = np.array([[seconds() for seconds in sides] for _ in range(ROUNDS + 1)])
    return timing.Ratio.of(times[1:]).median


def main() -> None:
    """Runs the benchmark at half the MACs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data_dir")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    case = setup.prepare(None, args.model, 8, {"data_dir": args.data_dir}, None)
    sample, test = case.examples["subset_val"], case.examples["dataset_test"]
    result = unitprune.prune(
        case.model, sample, keep_macs=0.5, edits="width", validation_data=test
    )
    even = case.structure.keep_all()
    for group in (group for group in case.structure.groups if group.maskable):
        even[group.start + round(0.7 * group.width) : group.start + group.width] = False
    for name, keep in {
        "prune()": planning.keep_of(case.structure, result.plan),
        "even": even,
    }.items():
        print(
            f"With {name} widths, a step is {step_ratio(case, keep):.2f} times as fast."
        )
    print(f"After prune(): {result.report.after.metric:.2%}", flush=True)
    if args.epochs:
        start = time.perf_counter()
        tuned = unitprune.finetune(
            result, case.datasets[0], epochs=args.epochs, validation_data=test
        )
        seconds = time.perf_counter() - start
        print(f"After finetune(): {tuned.report.after.metric:.2%}, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
