"""`prune()`: a smaller model in one call, with no labels and no training."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from unitprune.graph.groups import costs, discovery
from unitprune.graph.groups.structure import Keep, Structure
from unitprune.graph.surgery import planning
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods import planner
from unitprune.methods.allocation.budget import Budget, read_shares
from unitprune.methods.allocation.speed import SpeedBudget
from unitprune.methods.evaluation import assessment, judge, sanity
from unitprune.methods.evaluation.timing import Runtime
from unitprune.methods.repair import biases, factorization
from unitprune.methods.repair.registry import repair_name
from unitprune.methods.scoring import registry
from unitprune.methods.scoring.layer_choice import free_groups
from unitprune.methods.task.outputs import KINDS, Output
from unitprune.reports.report import Figures, Report, Width
from unitprune.utils import checks

# The sample has at least `_USUAL_SAMPLE` examples, unless they pass the bytes.
# Cheap models, whose layers have few rows for each example, get more.
_USUAL_SAMPLE, _LARGEST_SAMPLE = 1024, 16384
_SAMPLE_MACS, _SAMPLE_BYTES = 2e10, 640 * 2**20
_USUAL_BATCH = 32
_NOUNS = {"macs": "MACs", "params": "parameters", "units": "units"}
_SEARCH_STEPS, _SEARCH_PRECISION, _ROUNDING = 10, 1.03, 1e-7

Shares = float | Sequence[float] | None


class Origin(NamedTuple):
    """What `finetune` must know of the call that made a result."""

    fitted: sampling.Seen
    outputs: Any
    check_scaling: bool


@dataclasses.dataclass(frozen=True)
class Result:
    """A pruned model, which units it kept, and how it compares with the full one.

    It also holds the `original` model, and what its `outputs` were taken for.
    """

    model: keras.Model
    plan: Plan
    report: Report
    original: keras.Model
    outputs: Sequence[Output]
    origin: Origin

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
    scorer: str | registry.Scorer = "reconstruction",
    repair: str = "refit",
    allocation: str = "measured",
    round_to: int | None = None,
    validation_data: Any = None,
    metric: Any = None,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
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
        max_drop: Finds the fewest MACs at which no output's `metric` on
            `validation_data` is more than this much worse: 0.01 is one point of
            accuracy. Unless a metric is named, a classifier's mean recall counts too.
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
        metric: A Keras metric, its name, or a function of labels and predictions: for
            the first output, or a dict or list of them. By default the compiled one,
            else a classifier's accuracy, else the compiled loss or the squared error.
        outputs: "logits", "softmax", "binary_logits", "sigmoid" or "regression", or a
            list or dict of them, if the compiled loss and the labels do not tell.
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
    method = _Method(registry.find_scorer(scorer), allocation, repair_name(repair))
    planner.check_allocation(allocation)
    checks.optional_integers(1, round_to=round_to)
    checks.optional_integers(sampling.FEWEST_EXAMPLES, max_examples=max_examples)
    checks.seed(seed)
    validation = judge.open_validation(model, validation_data)
    sample = sampling.draw(
        model, data, lambda first: max_examples or _sample_size(model, first), seed
    )
    sanity.require_finite(sample)
    job = _Job(model, sample, method, (exclude, allow_inexact), seed)
    job.choose_runtime(timing, batch_size, is_timed=speedup is not None)
    budget = job.budget(measure, round_to)
    for share in shares:
        budget.limit(share)
    job.prepare(outputs, validation, metric, check_scaling)
    for output in job.task.outputs if verbose else ():
        print(
            f"Output {output.name!r} is taken as {output.kind}: {KINDS[output.kind]}."
        )
    if speedup is not None:
        asked = f"at least {speedup:g} times the speed"
        return job.result(*job.cut_for_speed(speedup, round_to), asked)
    if max_drop is not None:
        keep, narrow, stopped = _smallest_within(job, budget, max_drop)
        return job.result(
            keep, narrow, f"the fewest MACs that lose at most {max_drop:g}", stopped
        )
    results = [
        job.result(*job.cut(budget, x), f"at most {x:.1%} of the {_NOUNS[measure]}")
        for x in shares
    ]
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
    structure = discovery.find_groups(tracer.trace(model, Examples(model, first)))
    cheap = _SAMPLE_MACS / max(1, costs.macs(structure, structure.keep_all()))
    fitting = _SAMPLE_BYTES // sum(x.nbytes for x in first.inputs)
    return int(
        max(
            sampling.FEWEST_EXAMPLES,
            min(np.clip(cheap, _USUAL_SAMPLE, _LARGEST_SAMPLE), fitting),
        )
    )


@dataclasses.dataclass(frozen=True)
class _Method:
    scorer: registry.Scorer
    allocation: str
    repair: str

    def __str__(self) -> str:
        name = registry.scorer_name(self.scorer)
        return f"scorer {name}, {self.allocation} widths, repair {self.repair}"


class _Job:
    """One model with its sample. Nothing long happens before the first `cut`."""

    def __init__(
        self,
        model: keras.Model,
        sample: Chunk,
        method: _Method,
        choice: tuple[Any, bool],
        seed: int,
    ) -> None:
        self._method, self._seed = method, seed
        self._held_out, self._fitted = sampling.split(sample)
        self._examples = examples = Examples(model, sample)
        self.runtime: Runtime
        self.original = discovery.find_groups(tracer.trace(model, examples))
        self._free = free_groups(self.original, *choice)
        self._wide, self._added = self.original, tuple[str, ...]()
        self._aligns = method.repair == "refit" and bool(
            factorization.dot_products(self.original, self._free)
        )
        lacks_bias = biases.lacking_bias(self.original, self._free)
        if self._aligns or (method.repair != "none" and lacks_bias):  # Needs a copy.
            self._wide, self._added = biases.with_biases(
                self.original, self._free, examples
            )
            self._free = [self._wide.by_name[group.name] for group in self._free]

    def prepare(
        self, kinds: Any, validation: Examples | None, metric: Any, check_scaling: bool
    ) -> None:
        """Works out the task, checks the data, and evaluates the full model."""
        fitted = sampling.Seen.of(self._fitted, self._seed)
        self._origin = Origin(fitted, kinds, check_scaling)
        self.task = judge.checked_task(
            self.original, self._examples, validation, kinds, check_scaling
        )
        self.judge = judge.Judge(self.task, self._held_out, validation, metric)

    def budget(self, measure: str, round_to: int | None) -> Budget:
        whole = self.original.model.count_params() if measure == "params" else None
        return Budget(self._wide, self._free, measure, round_to, whole)

    @functools.cached_property
    def _planner(self) -> planner.Planner:
        if self._aligns:
            examples = Examples(self._wide.model, self._fitted)
            factorization.align(self._wide, self._free, examples)
        task = self.task.of_copy(self._wide)
        return planner.Planner(self._wide, self._free, self._fitted, task, self._seed)

    def cut(self, budget: Budget, share: float) -> tuple[Keep, Structure]:
        method = self._method
        keep = self._planner.choose(budget, share, method.scorer, method.allocation)
        if method.repair == "refit":
            self._planner.release()
        return keep, self._planner.cut(keep, method.repair)

    def choose_runtime(
        self, runtime: Runtime, batch_size: int | None, is_timed: bool
    ) -> None:
        """Sets where time is measured. For a report alone, a smaller batch will do."""
        fixed = self.original.network.fixed_batch
        if fixed and batch_size not in (None, fixed):
            raise ValueError(
                f"Model {self.original.model.name!r} takes only batches of {fixed}, so "
                f"it cannot be timed at `batch_size={batch_size}`. Leave that out."
            )
        self.runtime = runtime
        if fixed or not (is_timed or batch_size):
            usual = assessment.usual_batch(self.original, self._fitted)
            self.runtime = Runtime(runtime.name, usual)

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
        if method.repair == "refit":
            self._planner.release()
        return keep, self._planner.cut(keep, method.repair)

    def result(
        self, keep: Keep, narrow: Structure, asked: str, stopped: str | None = None
    ) -> Result:
        both, judgement = (self.original, narrow), self.judge(narrow.network)
        seconds = assessment.latencies(both, self._fitted, self.runtime)
        before, after = (
            Figures(
                *assessment.sizes(each), assessment.file_size(each), 1000 * time, metric
            )
            for each, time, metric in zip(
                both, seconds, judgement.first_metric, strict=True
            )
        )
        report = Report(
            model_name=self.original.model.name,
            asked=asked,
            method=str(self._method),
            before=before,
            after=after,
            batch_size=self.runtime.batch_size,
            runtime=self.runtime.name,
            judgement=judgement,
            fitted=self._fitted.size,
            widths=tuple(self._width(group, keep) for group in self._wide.groups),
            uncounted=costs.uncounted(self.original),
            whole_layers=tuple(map(str, costs.whole_layers(self.original))),
            stopped=(stopped,) if stopped else (),
        )
        return Result(
            narrow.model,
            planning.plan_of(self._wide, keep, self._added),
            report,
            self.original.model,
            self.task.outputs,
            self._origin,
        )

    def _width(self, group: Any, keep: Keep) -> Width:
        reason = group.locked or group.inexact or "they are excluded"
        if group in self._free or (group.maskable and group.width == 1):
            reason = None
        return Width(group.name, group.width, int(keep[group.ids].sum()), reason)


def _smallest_within(
    job: _Job, budget: Budget, max_drop: float
) -> tuple[Keep, Structure, str]:
    """Bisects the share of MACs, and says what stopped that."""
    low, high, best = budget.least_share, 1.0, None
    stopped = "Hardly anything is left that can be removed."
    for _ in range(_SEARCH_STEPS):
        if high < low * _SEARCH_PRECISION:
            break
        share = (low + high) / 2
        keep, narrow = job.cut(budget, share)
        worst = max(job.judge.changes(narrow.network), key=lambda change: change.drop)
        if worst.drop <= max_drop + _ROUNDING:
            high, best = share, (keep, narrow)
        else:
            low, stopped = share, f"At {share:.1%} of the MACs, {worst}."
    note = "The validation data chose the size, so its figures may flatter."
    return *(best or job.cut(budget, 1.0)), f"{stopped} {note}"
