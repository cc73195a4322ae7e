"""`prune()` with no fine-tuning, beside single edits and Torch-Pruning, in one run.

python -m benchmarks.oneshot DATA_FOLDER RESNET56.keras MODEL [--keep_macs 0.5] ...

Each row is one whole call, timed beside one `model.predict` of the same images. Peak
memory is the process's so far, with the benchmark's own images. See `oneshot_models`
for the data.
"""

import argparse
import pathlib
import resource
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import unitprune
from benchmarks import oneshot_models
from benchmarks.oneshot_models import Case, score
from unitprune.graph.surgery import planning
from unitprune.methods.allocation.budget import Budget
from unitprune.methods.allocation.decisions import Candidates
from unitprune.methods.evaluation import timing
from unitprune.oneshot.job import Job

_BATCH = 32
_RESULT = Job.result


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """A call's result, and its seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def speedup(case: Case, small: keras.Model) -> float:
    """How many times as fast it is in compiled Keras, timed apart from `prune`."""
    x = tf.constant(case.calibration[:_BATCH])
    functions = [tf.function(model) for model in (case.model, small)]
    runners = [lambda run=function: run(x).numpy() for function in functions]
    return timing.Ratio.of(timing.take_turns(runners, 4, 3)[1:]).median


class Rows:
    """Prints the rows of one model."""

    def __init__(self, name: str, case: Case) -> None:
        self._name, self._case = name, case
        case.model.predict(
            case.calibration[:40], verbose=0
        )  # Compiles, and is not timed.
        _, self._predict = timed(case.model.predict, case.calibration, verbose=0)
        self._print(f"full: {score(case, case.model):.1f}", self._predict)

    def _print(self, text: str, seconds: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(
            f"{self._name} {text}; {seconds:.1f} s, {seconds / self._predict:.1f} "
            f"predicts, {peak:.1f} GB",
            flush=True,
        )

    def prune(self, **options: Any) -> unitprune.Result:
        """One call of `prune()`."""
        case = self._case
        with mock.patch.object(Job, "result", autospec=True) as spy:
            spy.side_effect = self._remember
            result, seconds = timed(
                unitprune.prune, case.model, case.calibration, verbose=False, **options
            )
        self._print_model(str(options), result.model, result.plan, seconds)
        return result

    def _remember(self, job: Job, *args: Any) -> unitprune.Result:
        self._job = job
        return _RESULT(job, *args)

    def alone(self, edit: str, share: float) -> None:
        """One kind of edit. To save time, it uses the last call's analysis."""
        try:
            rebuilt, seconds = timed(self._cut_with_only, edit, share)
        except ValueError as error:
            return print(f"{self._name} {edit} alone: {error}", flush=True)
        plan = planning.plan_of_rebuilt(rebuilt)
        self._print_model(f"{edit} alone", rebuilt.model, plan, seconds)

    def _cut_with_only(self, edit: str, share: float) -> Any:
        job = self._job
        structure, found = job._structure, job._candidates
        only = Candidates(
            found.groups if edit == "width" else [],
            found.layers if edit == "rank" else [],
            found.blocks if edit == "depth" else [],
        )
        return job._make(job._choose(Budget(structure, only, "macs", None), share))

    def _print_model(
        self, title: str, model: keras.Model, plan: unitprune.Plan, seconds: float
    ) -> None:
        case = self._case
        before, after = (
            unitprune.analyze(each, case.images[:1]).macs
            for each in (case.model, model)
        )
        self._print(
            f"{title}: {score(case, model):.1f}; MACs {after / before:.3f}, speed-up "
            f"{speedup(case, model):.2f}; {len(plan.keep)} narrowed, "
            f"{len(plan.ranks)} split, {len(plan.dropped)} dropped",
            seconds,
        )

    def finetune(self, result: unitprune.Result) -> None:
        """`finetune()` on the same unlabelled images."""
        tuned, seconds = timed(unitprune.finetune, result, self._case.calibration)
        undone = ", undone" * bool(tuned.report.stopped)
        self._print(f"finetune: {score(self._case, tuned.model):.1f}{undone}", seconds)

    def tradeoff(self) -> None:
        """`tradeoff()` with its own budgets."""
        case = self._case
        found, seconds = timed(unitprune.tradeoff, case.model, case.calibration)
        self._print(f"tradeoff:\n{found}\n", seconds)

    def peer(self, share: float) -> None:
        """Torch-Pruning, with each of the settings that have won a search."""
        from benchmarks import torch_pruning_peer as peer

        case = self._case
        for setting in peer.SETTINGS[self._name, share]:
            (net, reached), seconds = timed(
                peer.prune, case.model, case.calibration, share, setting
            )
            is_right = peer.predict(net, case.images).argmax(axis=1) == case.labels
            top1 = 100 * np.mean(is_right)
            self._print(
                f"Torch-Pruning {setting}: {top1:.1f}; MACs {reached:.3f}", seconds
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("resnet56", type=pathlib.Path)
    parser.add_argument("model")
    parser.add_argument("--keep_macs", type=float, nargs="*", default=[0.5])
    parser.add_argument("--speedup", type=float, nargs="*", default=[])
    parser.add_argument("--seeds", type=int, nargs="*", default=[8])
    parser.add_argument("--alone", nargs="*", default=[], help="Edits to try alone.")
    parser.add_argument(
        "--peer", type=float, nargs="*", default=[], help="Its budgets."
    )
    parser.add_argument("--finetune", action="store_true", help="The first result.")
    parser.add_argument("--tradeoff", action="store_true")
    args = parser.parse_args()
    rows = Rows(args.model, oneshot_models.load(args.model, args.data, args.resnet56))
    budgets = [{"keep_macs": share} for share in args.keep_macs]
    budgets += [{"speedup": times} for times in args.speedup]
    for budget in budgets:
        for seed in args.seeds:
            result = rows.prune(**budget, seed=seed)
            if (budget, seed) != (budgets[0], args.seeds[0]):
                continue
            for edit in args.alone:
                rows.alone(edit, budget["keep_macs"])
            if args.finetune:
                rows.finetune(result)
    for share in args.peer:
        rows.peer(share)
    if args.tradeoff:
        rows.tradeoff()


if __name__ == "__main__":
    main()
