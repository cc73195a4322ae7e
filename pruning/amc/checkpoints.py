"""An episode's thinned model on the disk: its plan and its narrow weights."""

import pathlib

import keras
import numpy as np

from unitprune.amc.env import AmcEnv
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning, rebuild
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.models import model_files, run_folder
from unitprune.utils import files

SUFFIX = ".npz"
_VERSION = 1


def save_checkpoint(env: AmcEnv, path: pathlib.Path) -> None:
    """Saves the episode's model, without building it."""
    network = env.workbench.structure.network
    weights = {f"weight/{i}": x for i, x in enumerate(env.workbench.narrow_weights())}
    shapes = {
        f"input/{i}": np.array(network.specs[t].shape[1:])
        for i, t in enumerate(network.inputs)
    }
    arrays = {"plan": np.array(env.plan.to_json()), **shapes, **weights}
    files.write(path, files.to_npz(arrays, _VERSION))


def load_checkpoint(path: files.PathLike) -> tuple[keras.Model, Plan]:
    """The narrow model and the plan of an episode, from a search's folder."""
    path = pathlib.Path(path).expanduser().with_suffix(SUFFIX)
    arrays = files.from_npz(path, _VERSION, path)
    plan = Plan.from_json(str(arrays.get("plan")), f"The plan in {path}")
    shapes, weights = (
        [x for name, x in arrays.items() if name.startswith(kind)]
        for kind in ("input/", "weight/")
    )
    full = model_files.load_file(path.parent / run_folder.INITIAL)
    structure = discovery.find_groups(
        tracer.trace_at(full, [tuple(x.tolist()) for x in shapes])
    )
    model = rebuild.rebuild(structure, planning.edits_of(structure, plan)).model
    model.set_weights(weights)
    return model, plan
