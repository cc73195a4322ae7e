"""Tables of comparisons for a paper, as CSV, Markdown or LaTeX."""

import dataclasses
import re
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tabulate

from unitprune.reports import compare_summary, records
from unitprune.reports.compare_summary import Spread, is_unpruned, split_label
from unitprune.reports.compare_table import CorrelationRow, Row
from unitprune.utils import checks

SUFFIXES = (".csv", ".md", ".tex")

# Braces keep a `[` at a row's start from being read as the last line break's option.
_LATEX = {**tabulate.LATEX_ESCAPE_RULES, "±": r"$\pm$", "[": "{[}", "|": r"\textbar{}"}


class _Variant(NamedTuple):
    """What a line of the table is for."""

    method: str
    allocation: str
    repair: str
    retraining: str
    finetune_epochs: int

    @classmethod
    def of(cls, row: Row) -> "_Variant":
        return cls(*(getattr(row, name) for name in cls._fields))


@dataclasses.dataclass(frozen=True)
class Table:
    """The same figures in two layouts, each with its header as its first row.

    Attributes:
        tidy: For CSV, with one number in a cell.
        wide: For reading, with "mean ± deviation" in a cell.
        names: How many of the first columns of `wide` are names.
    """

    tidy: Sequence[Sequence[Any]]
    wide: Sequence[Sequence[str]]
    names: int

    def text(self, suffix: str) -> str:
        """The content of a file with one of `SUFFIXES`."""
        if suffix == ".csv":
            return records.csv_text(self.tidy)
        escape = _latex if suffix == ".tex" else _markdown
        header, *rows = ([escape(cell) for cell in row] for row in self.wide)
        aligned = ["left"] * self.names + ["right"] * (len(header) - self.names)
        style = "latex_raw" if suffix == ".tex" else "pipe"
        options = {"disable_numparse": True, "colalign": aligned}
        return f"{tabulate.tabulate(rows, header, style, **options)}\n"


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in text)
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def _markdown(text: str) -> str:
    # Within a word an underscore is plain text, and so are brackets that are no link.
    return re.sub(r"[\\`*|<>&~$]|\b_|_\b|(?<=\])\(", r"\\\g<0>", text)


def accuracies(tables: Sequence[Sequence[Row]], baseline: str | None = None) -> Table:
    """Test accuracy in percent, with any paired differences from a `baseline`."""
    runs = compare_summary.by_run(tables)
    means = _spreads(runs)
    gains = _spreads(_differences(tables, baseline)) if baseline else {}
    tidy: list[list[Any]] = [
        [*_Variant._fields, "keep_macs", "runs", "accuracy", "accuracy_sd"]
    ]
    tidy[0] += ["difference", "difference_sd"] if baseline else []
    for variant, by_budget in means.items():
        for budget, mean in by_budget.items():
            gain = _numbers(gains.get(variant, {}).get(budget)) if baseline else []
            tidy.append([*variant, budget, mean.runs, *_numbers(mean), *gain])
    return Table(tidy, *_by_budget(means, gains, baseline))


_Spreads = dict[_Variant, dict[float, Spread]]


def _spreads(runs: Mapping[Hashable, Sequence[Row]]) -> _Spreads:
    """For each variant and budget, the spread of `test_acc`. Whole networks lead."""
    rows = [row for each in runs.values() for row in compare_summary.over_seeds(each)]
    values: dict[_Variant, dict[float, list[float]]] = {}
    for row in sorted(rows, key=lambda row: not is_unpruned(row)):
        by_budget = values.setdefault(_Variant.of(row), {})
        by_budget.setdefault(row.keep_macs, []).append(100 * row.test_acc)
    return {
        variant: {budget: Spread.of(each) for budget, each in by_budget.items()}
        for variant, by_budget in values.items()
    }


def _differences(
    tables: Sequence[Sequence[Row]], baseline: str
) -> dict[Hashable, list[Row]]:
    """Each run's rows, with their partner's accuracy subtracted from their own."""
    methods = dict.fromkeys(split_label(row.method)[0] for x in tables for row in x)
    checks.choice("--baseline", baseline, methods)

    def key(index: int, row: Row, whole: bool) -> Hashable:
        network = row.network or str(index)
        rest = row.seed, row.keep_macs, row.repair, row.retraining, row.finetune_epochs
        return network if whole else (network, *rest)

    partners: dict[Hashable, dict[str, float]] = {}
    for index, rows in enumerate(tables):
        for row in rows:
            if split_label(row.method)[0] == baseline:
                by_allocation = partners.setdefault(
                    key(index, row, is_unpruned(row)), {}
                )
                by_allocation[row.allocation] = row.test_acc
    paired: list[list[Row]] = [[] for _ in tables]
    for index, rows in enumerate(tables):
        for row in rows:
            found = partners.get(key(index, row, False)) or partners.get(
                key(index, row, True), {}
            )
            # A baseline that ran with one allocation is the partner of them all.
            only = next(iter(found.values())) if len(found) == 1 else None
            partner = found.get(row.allocation, only)
            if partner is not None and split_label(row.method)[0] != baseline:
                paired[index].append(
                    dataclasses.replace(row, test_acc=row.test_acc - partner)
                )
    return compare_summary.by_run(paired)


def _by_budget(
    means: _Spreads, gains: _Spreads, baseline: str | None
) -> tuple[list[list[str]], int]:
    """A column for each budget. Names that all pruned rows share are left out."""
    pruned = [x for x, each in means.items() if x.allocation != "none"] or list(means)
    names = [
        name
        for name in _Variant._fields
        if name == "method" or len({getattr(x, name) for x in pruned}) > 1
    ]
    budgets = sorted({budget for x in pruned for budget in means[x]}, reverse=True)
    header = [name.replace("finetune_", "").capitalize() for name in names]
    for budget in budgets:
        header += [f"{100 * budget:g}% of MACs", *[f"vs. {baseline}"] * bool(baseline)]
    rows = [header]
    for variant, by_budget in means.items():
        is_whole = variant not in pruned
        row = [
            "" if is_whole and name != "method" else str(getattr(variant, name))
            for name in names
        ]
        for budget in budgets:
            row.append(_cell(by_budget.get(1.0 if is_whole else budget)))
            row += [_cell(gains.get(variant, {}).get(budget), "+")] * bool(baseline)
        rows.append(row)
    return rows, len(names)


def correlations(tables: Sequence[Sequence[CorrelationRow]]) -> Table:
    """Each scorer's rank correlations with the oracle."""
    values: dict[str, list[tuple[float, ...]]] = {}
    for rows in compare_summary.by_run(tables).values():
        for method in dict.fromkeys(row.method for row in rows):
            own = [(x.within_layers, x.overall) for x in rows if x.method == method]
            means = tuple(map(statistics.fmean, zip(*own, strict=True)))
            values.setdefault(method, []).append(means)
    tidy: list[list[Any]] = [
        ["method", "runs", "within_layers", "within_layers_sd", "overall", "overall_sd"]
    ]
    wide = [["Method", "Within layers", "Over all layers"]]
    for method, runs in values.items():
        within, overall = map(Spread.of, zip(*runs, strict=True))
        tidy.append([method, len(runs), *_numbers(within, 2), *_numbers(overall, 2)])
        wide.append([method, _cell(within, digits=2), _cell(overall, digits=2)])
    return Table(tidy, wide, 1)


def _numbers(spread: Spread | None, digits: int = 1) -> list[Any]:
    values = (None, None) if spread is None else spread[:2]
    # Adding zero turns -0.0 into 0.0.
    return [None if x is None else round(x, digits) + 0.0 for x in values]


def _cell(spread: Spread | None, sign: str = "", digits: int = 1) -> str:
    mean, deviation = _numbers(spread, digits)
    text = "" if mean is None else f"{mean:{sign}.{digits}f}"
    return text if deviation is None else f"{text} ± {deviation:.{digits}f}"
