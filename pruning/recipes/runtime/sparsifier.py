"""Masks targets up to a sparsity. Recipes and the sparsity callback both use it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from unitprune.graph.groups.structure import Keep
from unitprune.methods import masks
from unitprune.methods.repair import apply, biases
from unitprune.methods.repair import registry as repairs
from unitprune.methods.scoring import registry
from unitprune.methods.statistics.cache import Statistics
from unitprune.recipes.runtime import patterns
from unitprune.recipes.runtime.action import Action, Context
from unitprune.recipes.runtime.schedules import Timing
from unitprune.recipes.runtime.targets import Target, mask_of, values


class Sparsifier:
    """Holds the masks of some targets.

    Args:
        context: The model.
        targets: What is masked.
        is_global: Whether the blocks of all targets are ranked together.
        scorer: Scores the units of groups, in place of their magnitude.
        repair_name: Repairs the consumers of groups.
    """

    def __init__(
        self,
        context: Context,
        targets: Sequence[Target],
        is_global: bool = False,
        scorer: str | None = None,
        repair_name: str = "none",
    ) -> None:
        self.context, self.targets, self._is_global = context, targets, is_global
        self._scorer = None if scorer is None else registry.find_scorer(scorer)
        self._repair = repair_name
        self._groups = [group for target in targets for group in target.groups]
        if (scorer or repair_name != "none") and not self._groups:
            raise ValueError(
                "a scorer or repair needs layers whose units are not locked."
            )
        if repair_name != "none":
            context.collector.examples.first(1)
            biases.require_biases(context.structure, self._groups)
        if scorer:
            self._scores(self._statistics())  # Fails now, if it lacks anything.
        ungrouped = [p.variable for target in targets for p in target.ungrouped]
        masks.prepare(context.model, ((variable, None) for variable in ungrouped))
        if self._groups:
            masks.attach(context.structure, self._groups)

    def prune(self, levels: Sequence[float]) -> None:
        """Masks the lowest-scoring blocks of each target, up to its sparsity."""
        counts = [np.count_nonzero(target.masked) for target in self.targets]
        wanted = [x * len(t.masked) for x, t in zip(levels, self.targets, strict=True)]
        if self._is_global and sum(counts) == round(sum(wanted)):
            return
        if not self._is_global and counts == list(map(round, wanted)):
            return
        statistics = self._statistics()
        scores = self._scores(statistics)
        if self._is_global:
            masked = patterns.lowest(np.concatenate(scores), round(sum(wanted)))
            chosen = np.split(masked, np.cumsum(list(map(len, scores)))[:-1])
        else:
            triples = zip(self.targets, scores, levels, strict=True)
            chosen = [target.pattern.choose(x, level) for target, x, level in triples]
        for target, masked, x in zip(self.targets, chosen, scores, strict=True):
            if target.pattern.keeps_one:
                masked[np.argmax(x)] = False
        self.assign(chosen, statistics)

    def assign(
        self, chosen: Sequence[np.ndarray], statistics: Statistics | None = None
    ) -> None:
        """Masks exactly the chosen blocks. With `statistics`, it repairs first."""
        context, changed = self.context, []
        if self._groups:
            keep = self._keep(chosen)
            repair = None
            if statistics:
                repair = repairs.compute(self._repair, statistics, keep)
            apply.mask_and_repair(context.structure, keep, repair)
        for target, masked in zip(self.targets, chosen, strict=True):
            target.masked = masked
            for parameter in target.ungrouped:
                mask = mask_of(parameter)
                # It takes over from earlier runs, whose weights may have been replaced.
                mask.holds = {k: v for k, v in mask.holds.items() if k[0] is context}
                mask.hold((context, target), target.blocks[parameter].spread(~masked))
                changed.append(mask)
        masks.enforce(context.model, changed)

    def release(self) -> None:
        """Lets all weights train again."""
        self.assign([np.zeros_like(target.masked) for target in self.targets])

    def zeros(self) -> list[np.ndarray]:
        """For each target, True for the blocks whose weights are all zero."""
        return [target.magnitudes() == 0 for target in self.targets]

    def _keep(self, chosen: Sequence[np.ndarray]) -> Keep:
        """The model's units once these targets mask `chosen`. Others' masks stay."""
        keep = masks.current(self.context.structure)
        for target, masked in zip(self.targets, chosen, strict=True):
            for group in target.groups:
                shared = self.context.masked_by.setdefault(
                    group, {None: ~keep[group.ids]}
                )
                shared[target] = masked
                keep[group.ids] = ~np.any(list(shared.values()), axis=0)
        return keep

    def _statistics(self) -> Statistics | None:
        if not self._groups:
            return None
        return Statistics(self.context.collector, self._groups, self.context.seed)

    def _scores(self, statistics: Statistics | None) -> list[np.ndarray]:
        found = []
        for target in self.targets:
            if self._scorer and statistics and target.groups:
                by_group = [
                    registry.score(self._scorer, statistics, g) for g in target.groups
                ]
                scores = np.sum(by_group, axis=0)
            else:
                scores = target.magnitudes()
            if statistics:
                for group in target.groups:
                    scores[~statistics.keep[group.ids]] = -np.inf
            if target.pattern.keeps_one:
                scores[np.argmax(scores)] = np.inf
            found.append(scores)
        return found


class Pruning(Action):
    """An action that keeps a sparsifier's masks, and says if it fell short.

    Args:
        title: What warnings call it.
        sparsifier: Its masks.
        timing: When it updates.
        update: What it does then.

    Attributes:
        starts: The sparsity that each target had at the start, once that is known.
        released: Whether it has let go of its masks.
    """

    def __init__(
        self,
        title: str,
        sparsifier: Sparsifier,
        timing: Timing,
        update: Callable[[int], None],
    ) -> None:
        super().__init__(timing, update, persistent=True, ends_early=True)
        self.title, self.sparsifier = title, sparsifier
        self.starts: list[float] = []
        self.released = False

    def release(self) -> None:
        """Lets go of the masks for good."""
        self.sparsifier.release()
        self.released = True

    def log(self, step: int) -> None:
        """Writes each parameter's measured sparsity."""
        log, targets = self.sparsifier.context.log, self.sparsifier.targets
        if log.folder is not None:
            scored = (p for target in targets for p in target.parameters)
            log.write(
                step,
                {
                    f"ParamPruning/{p.name}": float(np.mean(values(p) == 0))
                    for p in scored
                },
            )

    def conclude(self) -> str | None:
        targets = self.sparsifier.targets
        # `EarlyStopping` may have put back weights from before the last updates.
        held = [
            t.masked & x for t, x in zip(targets, self.sparsifier.zeros(), strict=True)
        ]
        restored = any(
            (t.masked != x).any() for t, x in zip(targets, held, strict=True)
        )
        if restored:
            self.sparsifier.assign(held)
        size = sum(len(target.masked) for target in targets)
        reached = sum(map(np.count_nonzero, held)) / size
        final = sum(target.final * len(target.masked) for target in targets) / size
        finished = self.last_due is not None and self.last_due == self.timing.end
        close = abs(reached - final) * size <= len(targets) / 2
        if self.released or np.isnan(final) or close or (finished and not restored):
            return None
        advice = (
            "Earlier weights were restored: set `start_from_epoch` of `EarlyStopping` "
            "past the schedule's end."
            if restored
            else "Train for longer, or end the schedule sooner."
        )
        return (
            f"{self.title}: training ended at a sparsity of {reached:.1%}, but the "
            f"final sparsity is {final:.1%}. {advice}"
        )

    def get_state(self) -> dict[str, np.ndarray]:
        masked = {f"gone_{i}": t.masked for i, t in enumerate(self.sparsifier.targets)}
        return {
            "starts": np.array(self.starts),
            "released": np.array(self.released),
            **masked,
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.starts, self.released = state["starts"].tolist(), bool(state["released"])
        targets = self.sparsifier.targets
        chosen = [
            state.get(f"gone_{i}", np.zeros(0, bool)) for i in range(len(targets))
        ]
        for target, masked in zip(targets, chosen, strict=True):
            if not target.fits(masked):
                raise ValueError(
                    f"{self.title}: the stored mask of {target.parameters[0].name} "
                    "does not fit its weights, so the schedule cannot go on. Start a "
                    "new run from those weights."
                )
        self.sparsifier.assign(chosen)
