"""A sweep's folder: `sweep.json`, and the pickles and the CSV that are made from it."""

import dataclasses
import pathlib
import pickle
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from unitprune.experiments.common import outdir, provenance
from unitprune.reports import sweep_table
from unitprune.reports.sweep_table import Point
from unitprune.utils import files

_VERSION = 1
_PICKLE_PROTOCOL = 4


@dataclasses.dataclass(frozen=True)
class Curve:
    """One layer swept with one method.

    Attributes:
        made_from: All that the figures depend on.
        points: The figures.
        dataset: Tells plots which curves are of one dataset, whatever their seeds.
    """

    made_from: Mapping[str, Any]
    points: list[Point]
    dataset: str | None = None


def pickle_name(val_size: int, layer: str, method: str, repair: str) -> str:
    """The file name of a curve. The `/` in a nested layer's name becomes `%2F`."""
    ending = {"none": False, "mean": True}.get(repair, repair)
    parts = (
        urllib.parse.quote(str(x), safe="") for x in (val_size, layer, method, ending)
    )
    return f"{'-'.join(parts)}.pickle"


class SweepStore:
    """The curves in a claimed folder, by the names of their pickles."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._path = folder, folder / outdir.SWEEP_RECORD
        self._curves: dict[str, Curve] = {}
        with outdir.stored(
            folder, self._path.name, sweep_table.FILE, _VERSION
        ) as content:
            for name, curve in content["curves"].items() if content else ():
                points = [Point(**point) for point in curve["points"]]
                self._curves[name] = Curve(
                    dict(curve["made_from"]), points, curve.get("dataset")
                )

    def is_done(self, name: str, made_from: Mapping[str, Any]) -> bool:
        """Whether a curve is there. One that was made from anything else is refused.

        `made_from` may be partial, to refuse early.
        """
        if not (self._folder / name).exists():
            return False
        if name not in self._curves:
            changes = f"{self._path.name} does not say how it was made"
        else:
            stored = {key: self._curves[name].made_from.get(key) for key in made_from}
            changes = provenance.differences(stored, made_from)
        if changes:
            raise ValueError(
                f"{self._folder / name} is not a result of this sweep: {changes}. Use "
                "another --outdir, or delete that file to have it made again."
            )
        return True

    def save(self, curves: Mapping[str, Curve], present: Iterable[str] = ()) -> None:
        """Adds curves. The pickles of those `present` are mended if they differ."""
        self._curves.update(curves)
        # The record goes first: a pickle without its record could not be trusted.
        content = {name: dataclasses.asdict(c) for name, c in self._curves.items()}
        files.write(self._path, files.to_json({"curves": content}, _VERSION))
        for name in (*curves, *present):
            points = self._curves[name].points
            columns = tuple(
                [getattr(p, f) for p in points] for f in sweep_table.FIGURES
            )
            files.write(self._folder / name, pickle.dumps(columns, _PICKLE_PROTOCOL))
        points = [point for curve in self._curves.values() for point in curve.points]
        files.write(self._folder / sweep_table.FILE, sweep_table.to_csv(points))
