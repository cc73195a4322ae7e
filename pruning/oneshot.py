"""`prune()`: a smaller model in one call, with no labels and no training."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune import checks
from unitprune.graph import costs, groups, planning, sampling, trace
from unitprune.graph.examples import Chunk, Examples
from unitprune.graph.plan import Plan
from unitprune.graph.structure import Keep, Structure
from unitprune.methods import assessment, biases, distance, planner, sanity, scoring
from unitprune.methods.budget import Budget, free_groups, read_shares
from unitprune.methods.metric import Validation, predict
from unitprune.methods.repair import repair_name
from unitprune.methods.runtimes import Runtime
from unitprune.methods.speed import SpeedBudget
from unitprune.reports.report import Agreement, Figures, Report, Width

# The sample has at least `_USUAL_SAMPLE` examples, unless they pass the bytes.
# Cheap models, whose layers have few rows for each example, get more.
_USUAL_SAMPLE, _LARGEST_SAMPLE = 1024, 16384
_SAMPLE_MACS, _SAMPLE_BYTES = 2e10, 640 * 2**20
_EXAMPLES_PER_HELD_OUT, _MOST_HELD_OUT = 10, 512
_USUAL_BATCH = 32
_SEARCH_STEPS, _SEARCH_PRECISION = 10, 1.03

Shares = float | Sequence[float] | None


@dataclasses.dataclass(frozen=True)
class Result:
    """A pruned model, which units it kept, and how it compares with the full one.

    It also holds the `original` model and what its `outputs` are, for `finetune`.
    """

    model: keras.Model
    plan: Plan
    report: Report
    original: keras.Model
    outputs: Sequence[distance.Output]

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def prune(
    model: keras.Model,
    data: Any,
    *,
    keep_macs: Shares = None,
    keep_params: Shares = None,
    keep_units: Shares = None,
    max_drop: float | None = None,
    speedup: float | None = None,
    batch_size: int | None = None,
    runtime: str = "keras",
    exclude: str | Iterable[str] = (),
    allow_inexact: bool = False,
    scorer: str | scoring.Scorer = "reconstruction",
    repair: str = "refit",
    allocation: str = "measured",
    round_to: int | None = None,
    validation_data: Any = None,
    metric: Any = None,
    outputs: str | Sequence[str] | None = None,
    max_examples: int | None = None,
    check_scaling: bool = True,
    seed: int = 8,
    verbose: bool = True,
) -> Any:
    """Returns a smaller, plain Keras model within a budget. Yours is untouched.

    Give exactly one of `keep_macs`, `keep_params`, `keep_units`, `max_drop` and
    `speedup`.

    Args:
        model: A trained model.
        data: A few hundred examples or more, as `Model.predict` or `fit` takes
            them, preprocessed as for training. They need no labels.
        keep_macs: The share of the multiply-accumulates that remains. A list of
            shares gives a list of results from one analysis.
        keep_params: Likewise, of the parameters.
        keep_units: Likewise, of the units that are not locked.
        max_drop: Finds the fewest MACs whose `metric` on `validation_data` is at
            most this much worse: 0.01 is one point of accuracy.
        speedup: How many times as fast the result must run on this machine.
        batch_size: The batch that time is measured at. By default 32.
        runtime: Where it is measured: "keras" (compiled), "litert" or "litert_int8".
        exclude: Layers or nested models that keep their width.
        allow_inexact: Whether groups that a layer norm or the like mixes may lose
            units too, such as a transformer's residual stream.
        scorer: Orders the units in each group: a function, or its name.
        repair: "refit", "mean" or "none".
        allocation: Sets the widths: "measured", "uniform" or "global".
        round_to: Widths are multiples of this. By default 8 for groups of 128
            units and more, and finer below.
        validation_data: Labelled examples on which the report gives `metric`.
        metric: A Keras metric, its name, or a function of labels and predictions.
            By default the compiled one, or else accuracy or the squared error.
        outputs: "logits", "softmax", "sigmoid" or "regression", or one for each
            output, if the choice that is printed is wrong.
        max_examples: The size of the sample that is drawn from `data`.
        check_scaling: Whether to refuse data that seems to be scaled wrongly.
        seed: For the sample, and for `rand`.
        verbose: Whether to print what each output is taken for.

    Returns:
        A `Result`, or a list of them for a list of shares.
    """
    budgets = {"macs": keep_macs, "params": keep_params, "units": keep_units}
    measure, shares = _read_budget(budgets, max_drop, speedup, validation_data)
    timing = Runtime(runtime, _USUAL_BATCH if batch_size is None else batch_size)
    method = _Method(scoring.find_scorer(scorer), allocation, repair_name(repair))
    planner.check_allocation(allocation)
    checks.optional_integers(1, round_to=round_to, max_examples=max_examples)
    checks.seed(seed)
    sample = sampling.draw(
        model, data, lambda first: max_examples or _sample_size(model, first), seed
    )
    sanity.require_finite(sample)
    job = _Job(model, sample, method, outputs, (exclude, allow_inexact), seed)
    job.runtime = timing if speedup or batch_size else job.usual_runtime(runtime)
    budget = job.budget(measure, round_to)
    for share in shares:
        budget.limit(share)
    if check_scaling:
        sanity.require_plausible(job.original, sample, job.outputs)
    for name, output in (
        zip(job.output_names, job.outputs, strict=True) if verbose else ()
    ):
        print(
            f"Output {name!r} is taken as {output.kind}: {distance.KINDS[output.kind]}."
        )
    if validation_data is not None:
        job.validation = Validation(
            job.original, validation_data, metric, job.outputs[0]
        )
    if speedup is not None:
        return job.result(*job.cut_for_speed(speedup, round_to))
    if max_drop is not None and job.validation:
        return job.result(*_smallest_within(job, budget, job.validation, max_drop))
    results = [job.result(*job.cut(budget, share)) for share in shares]
    return results if isinstance(budgets[measure], Iterable) else results[0]


def _read_budget(
    budgets: dict[str, Shares],
    max_drop: float | None,
    speedup: Any,
    validation_data: Any,
) -> tuple[str, list[float]]:
    given = {measure: value for measure, value in budgets.items() if value is not None}
    if len(given) + (max_drop is not None) + (speedup is not None) != 1:
        raise ValueError(
            "Give exactly one budget: `keep_macs`, `keep_params` or `keep_units` (the "
            "share that remains, such as 0.5), `max_drop` or `speedup`."
        )
    for measure, value in given.items():
        return measure, read_shares(f"keep_{measure}", value)
    if speedup is not None:
        checks.non_negative(speedup=speedup)
        if speedup <= 1:
            raise ValueError(
                f"`speedup` must be more than 1, such as 1.5. Got {speedup}."
            )
        return "macs", []
    checks.non_negative(max_drop=max_drop)
    if validation_data is None:
        raise ValueError(
            "`max_drop` needs labelled `validation_data` to measure the drop."
        )
    return "macs", []


def _sample_size(model: keras.Model, first: Chunk) -> int:
    structure = groups.find_groups(trace.trace(model, Examples(model, first)))
    cheap = _SAMPLE_MACS / max(1, costs.macs(structure, structure.keep_all()))
    fitting = _SAMPLE_BYTES // sum(x.nbytes for x in first.inputs)
    return int(max(1, min(np.clip(cheap, _USUAL_SAMPLE, _LARGEST_SAMPLE), fitting)))


@dataclasses.dataclass(frozen=True)
class _Method:
    scorer: scoring.Scorer
    allocation: str
    repair: str

    def __str__(self) -> str:
        name = scoring.scorer_name(self.scorer)
        return f"scorer {name}, {self.allocation} widths, repair {self.repair}"


class _Job:
    """One model with its sample. Nothing long happens before the first `cut`."""

    def __init__(
        self,
        model: keras.Model,
        sample: Chunk,
        method: _Method,
        kinds: Any,
        choice: tuple[Any, bool],
        seed: int,
    ) -> None:
        self._method, self._seed = method, seed
        self.validation: Validation | None = None
        self.runtime: Runtime
        examples = Examples(model, sample)
        self.original = groups.find_groups(trace.trace(model, examples))
        network = self.original.network
        self.outputs = distance.find_outputs(self.original, examples, kinds)
        self.output_names = [
            network.name(network.makers[t]) if t in network.makers else "input"
            for t in network.outputs
        ]
        self._free = free_groups(self.original, *choice)
        self._wide, self._added = self.original, tuple[str, ...]()
        if method.repair != "none" and biases.lacking_bias(self.original, self._free):
            self._wide, self._added = biases.with_biases(
                self.original, self._free, examples
            )
            self._free = [self._wide.by_name[group.name] for group in self._free]
        held = min(sample.size // _EXAMPLES_PER_HELD_OUT, _MOST_HELD_OUT)
        self._held_out, self._fitted = sample.part(0, held), sample.part(held, None)

    def budget(self, measure: str, round_to: int | None) -> Budget:
        whole = self.original.model.count_params() if measure == "params" else None
        return Budget(self._wide, self._free, measure, round_to, whole)

    @functools.cached_property
    def _planner(self) -> planner.Planner:
        return planner.Planner(
            self._wide, self._free, self._fitted, self.outputs, self._seed
        )

    def cut(self, budget: Budget, share: float) -> tuple[Keep, Structure]:
        method = self._method
        keep = self._planner.choose(budget, share, method.scorer, method.allocation)
        self._planner.release()
        return keep, self._planner.cut(keep, method.repair)

    def usual_runtime(self, name: str) -> Runtime:
        return Runtime(name, assessment.usual_batch(self.original, self._fitted))

    def cut_for_speed(
        self, speedup: float, round_to: int | None
    ) -> tuple[Keep, Structure]:
        method = self._method
        budget = SpeedBudget(
            self._wide, self._free, self.runtime, self._fitted, round_to, self.original
        )
        budget.require(speedup)
        keep = budget.search(
            speedup,
            lambda x: self._planner.choose(budget, x, method.scorer, method.allocation),
        )
        self._planner.release()
        return keep, self._planner.cut(keep, method.repair)

    def result(self, keep: Keep, narrow: Structure) -> Result:
        both, validation = (self.original, narrow), self.validation
        seconds = assessment.latencies(both, self._fitted, self.runtime)
        metrics = (
            (validation.before, validation(narrow)) if validation else (None, None)
        )
        before, after = (
            Figures(
                *assessment.sizes(each), assessment.file_size(each), 1000 * time, metric
            )
            for each, time, metric in zip(both, seconds, metrics, strict=True)
        )
        report = Report(
            model_name=self.original.model.name,
            method=str(self._method),
            before=before,
            after=after,
            batch_size=self.runtime.batch_size,
            runtime=self.runtime.name,
            metric_name=validation.name if validation else None,
            agreements=self._agreements(narrow),
            fitted=self._fitted.size,
            held_out=self._held_out.size,
            widths=tuple(self._width(group, keep) for group in self._wide.groups),
            uncounted=costs.uncounted(self.original),
        )
        plan = planning.plan_of(self._wide, keep, self._added)
        return Result(narrow.model, plan, report, self.original.model, self.outputs)

    def _width(self, group: Any, keep: Keep) -> Width:
        reason = group.locked or group.inexact or "they are excluded"
        if group in self._free or (group.maskable and group.width == 1):
            reason = None
        return Width(group.name, group.width, int(keep[group.ids].sum()), reason)

    def _agreements(self, narrow: Structure) -> tuple[Agreement, ...]:
        values: list[Any] = [None] * len(self.outputs)
        if self._held_out.size:
            examples = Examples(self.original.model, self._held_out)
            old, new = (predict(each, examples)[0] for each in (self.original, narrow))
            values = list(map(distance.Output.agreement, self.outputs, old, new))
        kinds = (output.kind for output in self.outputs)
        return tuple(map(Agreement, self.output_names, kinds, values))


def _smallest_within(
    job: _Job, budget: Budget, validation: Validation, max_drop: float
) -> tuple[Keep, Structure]:
    """Bisects the share of MACs. With nothing pruned, there is no drop."""
    low, high, best = budget.least_share, 1.0, None
    for _ in range(_SEARCH_STEPS):
        if high < low * _SEARCH_PRECISION:
            break
        share = (low + high) / 2
        candidate = job.cut(budget, share)
        if validation.drop(validation(candidate[1])) <= max_drop + 1e-7:
            high, best = share, candidate
        else:
            low = share
    return best or job.cut(budget, 1.0)
