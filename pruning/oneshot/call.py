"""`prune()`: a smaller model in one call, with no labels and no training."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from unitprune import backend
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.inputs import sampling
from unitprune.methods.allocation import decisions, strategies
from unitprune.methods.allocation.budget import read_shares
from unitprune.methods.allocation.problem import ALLOCATIONS, Allocation
from unitprune.methods.evaluation import judge
from unitprune.methods.evaluation.timing import Runtime
from unitprune.methods.repair.registry import RepairFunction, repair_name
from unitprune.methods.scoring import registry
from unitprune.methods.task.outputs import KINDS
from unitprune.oneshot import device_fit
from unitprune.oneshot.job import Job, Method
from unitprune.oneshot.limits import Limits
from unitprune.utils import checks, names

_USUAL_BATCH = 32
_NOUNS = {"macs": "MACs", "params": "parameters", "units": "units"}
_SEARCH_STEPS, _SEARCH_PRECISION, _ROUNDING = 10, 1.03, 1e-7
# A search for a share takes in inexact groups if the exact ones cannot reach this one.
_SEARCHED_SHARE = 0.5

Shares = float | Sequence[float] | None


@backend.library_call()
def prune(
    model: keras.Model,
    data: Any,
    *,
    keep_macs: Shares = None,
    keep_params: Shares = None,
    keep_units: Shares = None,
    max_drop: float | None = None,
    speedup: float | None = None,
    max_flash: int | str | None = None,
    max_ram: int | str | None = None,
    max_width: Mapping[str, int] | None = None,
    edits: str | Iterable[str] | None = None,
    batch_size: int | None = None,
    runtime: str = "keras",
    exclude: str | Iterable[str] = (),
    allow_inexact: bool | None = None,
    scorer: str | registry.Scorer | None = None,
    repair: str | RepairFunction = "refit",
    allocation: str | Allocation = "measured",
    round_to: int | None = None,
    validation_data: Any = None,
    metric: Any = None,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
    max_examples: int | None = None,
    check_scaling: bool = True,
    memory: bool = False,
    seed: int = 8,
    verbose: bool = True,
) -> Any:
    """Returns a smaller, plain Keras model within a budget. Yours is untouched.

    Give one of `keep_macs`, `keep_params`, `keep_units`, `max_drop` and `speedup`.
    `max_flash`, `max_ram` and `max_width` can be added, or take its place.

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
        max_flash: The bytes of the file that `export(int8=True, integer_io=True,
            batch_size=1)` writes. Text such as "64KB" does too.
        max_ram: The bytes of that file's arena in TensorFlow Lite Micro.
        max_width: The most units that some layers keep, by their names.
        edits: Any of "width" (remove units), "rank" (split layers) and "depth" (drop
            residual blocks). By default all three, but width alone with `keep_units`,
            a `scorer`, or the allocation "uniform" or "global".
        batch_size: The batch that time is measured at. By default 32.
        runtime: Where it is measured: "keras" (compiled), "litert" or "litert_int8".
        exclude: Layers or nested models that keep their width, and are neither split
            nor dropped.
        allow_inexact: Whether groups that a layer norm or the like mixes may lose
            units too, such as a transformer's residual stream. By default they do
            if the other groups cannot meet the budget.
        scorer: Orders the units in each group: a function, or its name. By default
            "reconstruction".
        repair: "refit", "mean", "none" or a registered repair.
        allocation: Chooses the edits: "measured", "uniform", "global" or a registered
            allocation.
        round_to: Widths and ranks are multiples of this. By default 8 for groups of
            128 units and more, and finer below.
        validation_data: Labelled examples on which the report gives `metric`.
        metric: A Keras metric, its name, or a function of labels and predictions: for
            the first output, or a dict or list of them. By default the compiled one,
            else a classifier's accuracy, else the compiled loss or the squared error.
        outputs: "logits", "softmax", "binary_logits", "sigmoid" or "regression", or a
            list or dict of them, if the compiled loss and the labels do not tell.
        max_examples: The size of the sample that is drawn from `data`.
        check_scaling: Whether to refuse data that seems to be scaled wrongly.
        memory: Whether the report gives flash and RAM without a budget for them.
        seed: For the sample, and for `rand`.
        verbose: Whether to print what each output is taken for.

    Returns:
        A `Result`, or a list of them for a list of shares.
    """
    budgets = {"macs": keep_macs, "params": keep_params, "units": keep_units}
    limits = Limits(device_fit.read_limits(max_flash, max_ram), max_width, memory)
    measure, shares = _read_budget(budgets, max_drop, speedup, validation_data, limits)
    timing = Runtime(runtime, _USUAL_BATCH if batch_size is None else batch_size)
    checks.optional_integers(1, round_to=round_to)
    checks.optional_integers(sampling.FEWEST_EXAMPLES, max_examples=max_examples)
    checks.seed(seed)
    allocation = ALLOCATIONS.name_of(allocation)
    method = Method(
        _read_edits(edits, measure, scorer is not None, allocation),
        registry.find_scorer("reconstruction" if scorer is None else scorer),
        allocation,
        repair_name(repair),
        names.listed(exclude),
        allow_inexact,
        round_to,
        seed,
    )
    validation = judge.open_validation(model, validation_data)
    needed = 1 / speedup if speedup else _SEARCHED_SHARE
    needed = min(shares) if isinstance(shares, list) and shares else needed
    job = Job(model, data, method, max_examples, measure, needed, limits)
    job.choose_runtime(timing, batch_size, is_timed=speedup is not None)
    shares = shares(job.budget.least_share) if callable(shares) else shares
    for share in shares:
        job.budget.limit(share)
    job.prepare(outputs, validation, metric, check_scaling)
    for output in job.task.outputs if verbose else ():
        print(
            f"Output {output.name!r} is taken as {output.kind}: {KINDS[output.kind]}."
        )
    if speedup is not None:
        asked = f"at least {speedup:g} times the speed"
        return job.result(job.cut_for_speed(speedup), asked)
    if max_drop is not None:
        rebuilt, stopped = _smallest_within(job, max_drop)
        asked = f"the fewest MACs that lose at most {max_drop:g}"
        return job.result(rebuilt, asked, stopped)
    if not shares:
        return job.result(job.cut(None), None)
    results = [
        job.result(job.cut(share), f"at most {share:.1%} of the {_NOUNS[measure]}")
        for share in shares
    ]
    return results[0] if isinstance(budgets[measure], numbers.Real) else results


def _read_edits(
    edits: Any, measure: str, has_scorer: bool, allocation: str
) -> tuple[str, ...]:
    """The edits that were asked for, or else those that suit the other arguments."""
    about_units = {
        "`keep_units`": measure == "units",
        f"The allocation {allocation!r}": allocation in strategies.WIDTH_ONLY,
    }
    if edits is None:
        return (
            ("width",) if has_scorer or any(about_units.values()) else decisions.EDITS
        )
    found = decisions.read_edits(edits)
    for what, is_given in about_units.items():
        if is_given and found != ("width",):
            raise ValueError(
                f"{what} is about units, and says nothing of splits or blocks. Leave "
                "`edits` out, or use `keep_macs` or `keep_params` with the allocation "
                "'measured'."
            )
    return found


def _read_budget(
    budgets: dict[str, Shares],
    max_drop: float | None,
    speedup: Any,
    validation_data: Any,
    limits: Limits,
) -> tuple[str, Any]:
    given = {measure: value for measure, value in budgets.items() if value is not None}
    count = len(given) + (max_drop is not None) + (speedup is not None)
    if not count and limits.asked:
        return "macs", []
    if count != 1:
        raise ValueError(
            "Give exactly one budget: `keep_macs`, `keep_params` or `keep_units` (the "
            "share that remains, such as 0.5), `max_drop` or `speedup`. `max_flash`, "
            "`max_ram` and `max_width` can be added, or take its place."
        )
    for measure, value in given.items():
        if callable(value):  # From `tradeoff`, whose shares depend on the least one.
            return measure, value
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


def _smallest_within(job: Job, max_drop: float) -> tuple[Rebuilt, str]:
    """Bisects the share of MACs, and says what stopped that."""
    low, high, best = job.budget.least_share, 1.0, None
    stopped = "Hardly anything is left that can be removed."
    for _ in range(_SEARCH_STEPS):
        if high < low * _SEARCH_PRECISION:
            break
        share = (low + high) / 2
        rebuilt = job.cut(share)
        worst = _worst_change(job, rebuilt)
        if worst.drop <= max_drop + _ROUNDING:
            high, best = share, rebuilt
        else:
            low, stopped = share, f"At {share:.1%} of the MACs, {worst}."
    note = "The validation data chose the size, so its figures may flatter."
    if best is None:
        worst = _worst_change(job, best := job.cut(1.0))
        if job.limits.asked and worst.drop > max_drop + _ROUNDING:
            raise ValueError(
                f"`max_drop={max_drop:g}` cannot be kept with {job.limits.asked}: "
                f"{worst}. Raise one of the budgets."
            )
    return best, f"{stopped} {note}"


def _worst_change(job: Job, rebuilt: Rebuilt) -> judge.MetricChange:
    changes = job.judge.changes(rebuilt.structure.network)
    return max(changes, key=lambda change: change.drop)
