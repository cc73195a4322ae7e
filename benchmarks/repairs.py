"""The three repairs on one plan, for models beyond plain convolutions.

The data folder is that of `oneshot_models`. The pretrained models need keras-hub.
"""

import argparse
import pathlib
import time

import keras

import unitprune
from benchmarks.oneshot_models import (
    PRETRAINED,
    TRAINED,
    Case,
    pretrained,
    score,
    trained,
)
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning
from unitprune.methods.repair import apply, biases
from unitprune.methods.repair import registry as repairs
from unitprune.methods.statistics.activations import Collector
from unitprune.methods.statistics.cache import Statistics


def with_means(case: Case, plan: unitprune.Plan) -> keras.Model:
    """What `repair="mean"` gives for this plan, without analysing the model again."""
    original, examples = discovery.open_model(case.model, case.calibration)
    cut = original.cut_groups(planning.keep_of(original, plan))
    structure, _ = biases.with_biases(original, cut, examples)
    keep = planning.keep_of(structure, plan)
    statistics = Statistics(
        Collector(structure, examples), structure.cut_groups(keep), 0
    )
    apply.mask_and_repair(structure, keep, repairs.compute("mean", statistics, keep))
    return unitprune.remove_masked(structure.model, examples)


def main() -> None:
    """Prints a row for each model: full, none, mean and refit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("names", nargs="*", default=[*TRAINED, *PRETRAINED])
    args = parser.parse_args()
    for name in args.names:
        case = (trained if name in TRAINED else pretrained)(name, args.data)
        share, start = 0.5 if name in TRAINED else 0.75, time.perf_counter()
        result = unitprune.prune(
            case.model, case.calibration, keep_macs=share, edits="width", verbose=False
        )
        seconds = time.perf_counter() - start
        plain = unitprune.apply_plan(case.model, result.plan, case.calibration)
        models = case.model, plain, with_means(case, result.plan), result.model
        scores = " | ".join(f"{score(case, model):.1f}" for model in models)
        print(f"| {name} | {share} | {scores} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
