"""Looking at a model and cutting it exactly. The caller's model is untouched."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from unitprune import backend
from unitprune.graph.groups import blocks, costs, discovery
from unitprune.graph.groups.structure import Group, Keep, Structure
from unitprune.graph.surgery import planning, shrink, splits
from unitprune.graph.surgery.edits import Edits
from unitprune.graph.surgery.plan import Plan
from unitprune.methods import masks
from unitprune.methods.repair import biases
from unitprune.methods.scoring import selection
from unitprune.reports import tables
from unitprune.utils import checks, files


@dataclasses.dataclass(frozen=True, repr=False)
class Analysis:
    """What can be pruned in a model, and what the model costs.

    Attributes:
        macs: Multiply-accumulates of convolutions and matrix products, for one
            example.
        params: The number of weights, trainable or not.
        groups: The sets of units that go together, locked ones included.
        uncounted: Layers whose MACs cannot be known, and are missing from `macs`.
        group_costs: For each group by name, the MACs and the parameters of the
            weights that shrink with it.
        whole_layers: The layers whose inside is not followed, each with its `name`,
            `reason`, `macs` and `params`.
        splittable: The layers that can be split.
        blocks: The residual blocks that can be dropped, each by its last layer.
    """

    macs: int
    params: int
    groups: tuple[Group, ...]
    uncounted: tuple[str, ...]
    group_costs: Mapping[str, tuple[int, int]]
    whole_layers: tuple[costs.WholeLayer, ...]
    splittable: tuple[str, ...]
    blocks: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [self._groups_table() if self.groups else "No units can be removed."]
        if self.whole_layers:
            rows = [
                (layer.name, layer.kind, f"{layer.macs:,}", f"{layer.params:,}")
                for layer in self.whole_layers
            ]
            headers = ("Stays whole", "Class", "MACs", "Parameters")
            lines += ["", tables.table(headers, rows, 2)]
        lines.append(
            f"\n{self.macs:,} MACs for one example, {self.params:,} parameters."
        )
        lines.append(
            f"{len(self.splittable)} layer(s) can be split, and {len(self.blocks)} "
            "residual block(s) dropped."
        )
        if self.uncounted:
            lines.append(f"The MACs leave out: {checks.listing(self.uncounted)}.")
        lines += [
            f"{g.name} is {_status(g)}: {g.locked or g.inexact}."
            for g in self.groups
            if not g.maskable
        ]
        return "\n".join([*lines, *map(str, self.whole_layers)])

    def _groups_table(self) -> str:
        headers = (
            "Group",
            "Status",
            "Units",
            "Producers",
            "Consumers",
            "MACs",
            "Parameters",
        )
        rows = [
            (
                g.name,
                _status(g),
                g.width,
                len(g.producers),
                len(g.consumers),
                *(f"{x:,}" for x in self.group_costs[g.name]),
            )
            for g in self.groups
        ]
        return tables.table(headers, rows, 2)


def _status(group: Group) -> str:
    return "locked" if group.locked else "inexact" if group.inexact else "prunable"


@backend.library_call()
def analyze(model: keras.Model, data: Any = None) -> Analysis:
    """Finds a model's groups and counts its costs.

    Args:
        model: A built model.
        data: Examples, needed only where the model leaves its input size open.
    """
    structure, _ = discovery.open_model(model, data)
    keep = structure.keep_all()
    return Analysis(
        costs.macs(structure, keep),
        costs.params(structure, keep),
        structure.groups,
        costs.uncounted(structure),
        costs.by_group(structure),
        costs.whole_layers(structure),
        tuple(
            structure.network.name(x.host or x) for x in splits.splittable(structure)
        ),
        tuple(block.name for block in blocks.find_blocks(structure)),
    )


@backend.library_call()
def remove_units(
    model: keras.Model, units: Mapping[str, Iterable[int]], data: Any = None
) -> keras.Model:
    """Returns a narrower copy of a model, with no repair.

    Layers that are coupled to a named one lose the same units.

    Args:
        model: A built model.
        units: For each layer, the indices of the units to remove.
        data: Examples, needed only where the model leaves its input size open.
    """
    structure, examples = discovery.open_model(model, data)
    return shrink.shrink(structure, Edits(_without(structure, units)), examples).model


@backend.library_call()
def plan_removal(
    model: keras.Model, units: Mapping[str, Iterable[int]], data: Any = None
) -> Plan:
    """The plan of the cut that `remove_units` would make."""
    structure, _ = discovery.open_model(model, data)
    return planning.plan_of(structure, _without(structure, units))


@backend.library_call()
def apply_plan(
    model: keras.Model, plan: Plan | files.PathLike, data: Any = None
) -> keras.Model:
    """Returns a copy of a model with the edits of a plan.

    A plan holds no weights: the copy has the model's own, with no repair. A layer is
    split by a plain SVD.

    Args:
        model: The model that the plan was made for, or a freshly built copy of it.
        plan: A plan, or the path of a `plan.json`.
        data: Examples, needed only where the model leaves its input size open.
    """
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    structure, examples = discovery.open_model(model, data)
    rebuilt = shrink.shrink(structure, planning.edits_of(structure, plan), examples)
    return apply_plan(rebuilt.model, plan.later, data) if plan.later else rebuilt.model


def _without(structure: Structure, units: Mapping[str, Iterable[int]]) -> Keep:
    if not isinstance(units, Mapping):
        raise ValueError(
            f"`units` must map layer names to indices, like {{'conv_2': [0, 5]}}, "
            f"got {units!r}."
        )
    keep = structure.keep_all()
    for name, indices in units.items():
        _, ids = structure.layer_units(name)
        gone = ids[_indices(name, indices, len(ids))]
        keep[gone] = False
        found = structure.groups_of(gone)
        if sum(group.holds(gone).sum() for group in found) < len(gone):
            raise ValueError(
                f"Cannot remove {indices!r} from {name!r}: some of those come from a "
                "model input or a layer with no rule, so their number is fixed."
            )
        for group in found:
            structure.unlocked(group, name)
            selection.require_survivor(group, int((~keep[group.ids]).sum()))
    return keep


@backend.library_call()
def remove_masked(model: keras.Model, data: Any = None) -> keras.Model:
    """Returns a copy without the units that the model's masks hold at zero."""
    structure, examples = discovery.open_model(model, data)
    return shrink.shrink(structure, Edits(masks.current(structure)), examples).model


def _indices(name: str, indices: Any, width: int) -> np.ndarray:
    listed = list(indices) if isinstance(indices, Iterable) else None
    if listed is None or not all(
        checks.is_integer(i) and 0 <= i < width for i in listed
    ):
        raise ValueError(
            f"{name!r} has {width} units, so give a list of integers from 0 to "
            f"{width - 1}, not {indices!r}."
        )
    return np.array(listed, int)


@backend.library_call()
def add_biases(model: keras.Model, data: Any = None) -> keras.Model:
    """Returns a copy that computes the same, and can take bias propagation.

    A consumer gets a bias of zeros if it has none, and no bias or batch norm
    follows it on every path. The model's masks are copied too.
    """
    structure, examples = discovery.open_model(model, data)
    return biases.with_biases(
        structure, [g for g in structure.groups if g.maskable], examples
    )[0].model
