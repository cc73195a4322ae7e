"""One model with its sample, from the checks of its data to the reports on its cuts."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from unitprune.conversion import footprint
from unitprune.graph.groups import costs, discovery
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery import planning
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.rebuilt import Rebuilt
from unitprune.graph.surgery.splits import Split
from unitprune.inputs import sampling
from unitprune.inputs.examples import Chunk, Examples
from unitprune.methods.allocation.budget import Budget, Options
from unitprune.methods.allocation.decisions import Candidates, Cap
from unitprune.methods.allocation.device import Bytes
from unitprune.methods.allocation.speed import SpeedBudget
from unitprune.methods.evaluation import assessment, judge, sanity
from unitprune.methods.evaluation.timing import Runtime
from unitprune.methods.planner import Planner
from unitprune.methods.repair import biases, factorization
from unitprune.methods.scoring import registry
from unitprune.oneshot.device_fit import DeviceFit
from unitprune.oneshot.limits import Limits, cap_at
from unitprune.oneshot.result import Origin, Result
from unitprune.reports.report import Figures, Rank, Report, Width

# The sample has at least `_USUAL_SAMPLE` examples, unless they pass the bytes.
# Cheap models, whose layers have few rows for each example, get more.
_USUAL_SAMPLE, _LARGEST_SAMPLE = 1024, 16384
_SAMPLE_MACS, _SAMPLE_BYTES = 2e10, 640 * 2**20
# A repaired model can be a few bytes over what its shape measured.
_CORRECTIONS = 3


@dataclasses.dataclass(frozen=True)
class Method:
    """How a model is pruned. The fields are `prune`'s arguments, checked."""

    edits: tuple[str, ...]
    scorer: registry.Scorer
    allocation: str
    repair: str
    exclude: str | Iterable[str]
    allow_inexact: bool | None
    round_to: int | None
    seed: int

    def __str__(self) -> str:
        scorer, edits = registry.scorer_name(self.scorer), ", ".join(self.edits)
        return (
            f"edits of {edits}; scorer {scorer}, allocation {self.allocation}, "
            f"repair {self.repair}"
        )


class Job:
    """Nothing long happens before the first `cut`.

    Args:
        model: The user's model, which is left untouched.
        data: Their data.
        method: How to prune.
        max_examples: The size of the sample, if they chose one.
        measure: What the budget is in: "macs", "params" or "units".
        needed_share: The share that must be within reach. It tells whether inexact
            groups are needed.
        limits: What must hold besides that budget.

    Attributes:
        original: The model's structure.
        budget: The options, and what they cost.
    """

    runtime: Runtime

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        method: Method,
        max_examples: int | None,
        measure: str,
        needed_share: float,
        limits: Limits,
    ) -> None:
        size_for = functools.partial(_sample_size, model, max_examples)
        sample = sampling.draw(model, data, size_for, method.seed)
        sanity.require_finite(sample)
        self._held_out, self._fitted = sampling.split(sample)
        self._method, self._examples = method, Examples(model, sample)
        self.original, _ = discovery.open_model(model, self._examples)
        inexact = self._uses_inexact(measure, needed_share)
        found = Candidates.find(self.original, method.edits, method.exclude, inexact)
        # What is edited: the original, or a copy with biases or weights of its own.
        self._structure, self._added_biases = self.original, tuple[str, ...]()
        self._aligns = method.repair == "refit" and bool(
            factorization.dot_products(self.original, found.groups)
        )
        lacks_bias = biases.lacking_bias(self.original, found.groups)
        if self._aligns or (method.repair != "none" and lacks_bias):
            self._structure, self._added_biases = biases.with_biases(
                self.original, found.groups, self._examples
            )
            found = Candidates.find(
                self._structure, method.edits, method.exclude, inexact
            )
        self._candidates = found
        whole = model.count_params() if measure == "params" else None
        self.budget = Budget(self._structure, found, measure, method.round_to, whole)
        self.limits, self._cap = limits, limits.width_cap(self._structure, found)
        self.budget = self.budget.changed(self._cap)
        self._device = None
        if limits.device:
            self._device = DeviceFit(
                self._structure, self.budget, self._fitted, limits.device
            )
            self._device.require()
        self._footprint = functools.lru_cache(2)(
            functools.partial(footprint.of_model, sample=self._fitted)
        )

    def _uses_inexact(self, measure: str, needed_share: float) -> bool:
        """Unless the user says, it is whether exact groups cannot meet the budget."""
        method, structure = self._method, self.original
        if method.allow_inexact is not None:
            return method.allow_inexact
        if not any(group.inexact and not group.locked for group in structure.groups):
            return False
        exact = Candidates.find(structure, ["width"], method.exclude)
        return (
            Budget(structure, exact, measure, method.round_to).least_share
            > needed_share
        )

    def prepare(
        self, kinds: Any, validation: Examples | None, metric: Any, check_scaling: bool
    ) -> None:
        """Works out the task, checks the data, and evaluates the full model."""
        fitted = sampling.Seen.of(self._fitted, self._method.seed)
        self._origin = Origin(fitted, kinds, check_scaling)
        self.task = judge.checked_task(
            self.original, self._examples, validation, kinds, check_scaling
        )
        self.judge = judge.Judge(self.task, self._held_out, validation, metric)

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

    @functools.cached_property
    def _planner(self) -> Planner:
        if self._aligns:
            examples = Examples(self._structure.model, self._fitted)
            factorization.align(self._structure, self._candidates.groups, examples)
        task, seed = self.task.of_copy(self._structure), self._method.seed
        return Planner(self._structure, self._candidates, self._fitted, task, seed)

    def _choose(self, options: Options, share: float) -> Edits:
        method = self._method
        return self._planner.choose(options, share, method.scorer, method.allocation)

    def _make(self, edits: Edits) -> Rebuilt:
        if self._method.repair == "refit":
            self._planner.release()
        return self._planner.cut(edits, self._method.repair)

    def cut(self, share: float | None) -> Rebuilt:
        """The repaired model with this share of the budget's measure, if any."""

        def cut_under(cap: Cap) -> Rebuilt:
            options = self.budget.changed(cap)
            return self._make(self._choose(options, share or 1))

        return self._within_limits(cut_under, has_budget=share is not None)

    def _within_limits(
        self, cut_under: Callable[[Cap], Rebuilt], has_budget: bool
    ) -> Rebuilt:
        """Makes a cut, with the options that leave it within any flash and RAM."""
        device = self._device
        if device is None:
            return cut_under(self._cap)
        if has_budget:  # It may be enough by itself.
            rebuilt = cut_under(self._cap)
            if device.allows(self._footprint(rebuilt.structure)):
                return rebuilt
        tighter = Bytes(0, 0)
        for _ in range(_CORRECTIONS):
            edits = device.search(self._choose, tighter)
            rebuilt = cut_under(cap_at(edits)) if has_budget else self._make(edits)
            found = self._footprint(rebuilt.structure)
            if device.allows(found):
                return rebuilt
            tighter = Bytes(
                *(
                    2 * (x + y)
                    for x, y in zip(tighter, device.excess(found), strict=True)
                )
            )
        raise ValueError(
            f"No cut was found with {self.limits.asked}. The last needs "
            f"{found.flash:,} bytes of flash and {found.ram:,} of RAM. Try a slightly "
            "lower budget."
        )

    def cut_for_speed(self, speedup: float) -> Rebuilt:
        """The repaired model that is just this many times as fast."""
        budget = SpeedBudget(
            self._structure,
            self._candidates,
            self.runtime,
            self._fitted,
            self._method.round_to,
            self.original,
        )
        budget.require(speedup)

        def cut_under(cap: Cap) -> Rebuilt:
            found = budget.search(speedup, self._choose, cap)
            return self._closest(list(map(self._make, found)))

        return self._within_limits(cut_under, has_budget=True)

    def _closest(self, cuts: Sequence[Rebuilt]) -> Rebuilt:
        if len(cuts) == 1:
            return cuts[0]
        # On fitted examples, so that the held-out ones never choose a result.
        runners = [judge.runner_of(cut.structure.network) for cut in cuts]
        distances = self.judge.distances(self._fitted.part(0, _USUAL_SAMPLE), runners)
        return cuts[int(np.argmin(distances))]

    def result(
        self, rebuilt: Rebuilt, asked: str | None, stopped: str | None = None
    ) -> Result:
        """Judges and times a model, and reports on it."""
        both, edits = (self.original, rebuilt.structure), rebuilt.edits
        judgement = self.judge(rebuilt.structure.network)
        seconds = assessment.latencies(both, self._fitted, self.runtime)
        file_sizes = self._file_size, assessment.file_size(rebuilt.structure)
        before, after = (
            Figures(*assessment.sizes(each), file_size, 1000 * time, metric)
            for each, file_size, time, metric in zip(
                both, file_sizes, seconds, judgement.first_metric, strict=True
            )
        )
        is_estimate = False
        if self._device or self.limits.memory:
            new, old = map(self._footprint, reversed(both))
            before = before._replace(flash=old.flash, ram=old.ram)
            after = after._replace(flash=new.flash, ram=new.ram)
            is_estimate = new.is_estimate
        report = Report(
            model_name=self.original.model.name,
            asked=", and ".join(filter(None, [asked, self.limits.asked])),
            method=str(self._method),
            before=before,
            after=after,
            batch_size=self.runtime.batch_size,
            runtime=self.runtime.name,
            judgement=judgement,
            fitted=self._fitted.size,
            widths=tuple(self._width(each, edits) for each in _groups_left(rebuilt)),
            ranks=tuple(_ranks(self._structure, edits)),
            dropped=tuple(block.name for block in edits.dropped),
            uncounted=costs.uncounted(self.original),
            whole_layers=tuple(map(str, costs.whole_layers(self.original))),
            stopped=(stopped,) if stopped else (),
            ram_is_estimate=is_estimate,
        )
        plan = planning.plan_of_rebuilt(rebuilt, self._added_biases)
        model = self.original.model
        return Result(
            rebuilt.model, plan, report, model, self.task.outputs, self._origin
        )

    @functools.cached_property
    def _file_size(self) -> int | None:
        return assessment.file_size(self.original)

    def _width(self, group: Group, edits: Edits) -> Width:
        spared = "they are excluded" if "width" in self._method.edits else None
        reason = group.locked or group.inexact or spared
        if group in self._candidates.groups or (group.maskable and group.width == 1):
            reason = None
        return Width(group.name, group.width, int(edits.keep[group.ids].sum()), reason)


def _sample_size(model: keras.Model, chosen: int | None, first: Chunk) -> int:
    if chosen:
        return chosen
    structure, _ = discovery.open_model(model, first)
    cheap = _SAMPLE_MACS / max(1, costs.macs(structure, structure.keep_all()))
    fitting = _SAMPLE_BYTES // sum(x.nbytes for x in first.inputs)
    size = min(np.clip(cheap, _USUAL_SAMPLE, _LARGEST_SAMPLE), fitting)
    return int(max(sampling.FEWEST_EXAMPLES, size))


def _groups_left(rebuilt: Rebuilt) -> list[Group]:
    """The original's groups, without those that went with a block."""
    structure = rebuilt.original
    gone = {node for block in rebuilt.edits.dropped for node in block.nodes}
    return [x for x in structure.groups if not gone.issuperset(structure.producers[x])]


def _ranks(structure: Structure, edits: Edits) -> Iterable[Rank]:
    for node, rank in edits.ranks.items():
        name = structure.network.name(node.host or node)
        yield Rank(name, Split(structure, node).full_rank, rank)
