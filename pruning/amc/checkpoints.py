"""An episode's narrow model on the disk: its plan and its narrow weights."""

import pathlib

import keras

from unitprune.amc.env import AmcEnv
from unitprune.graph.groups import discovery
from unitprune.graph.surgery import planning, rebuild
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.models import model_files, run_folder
from unitprune.utils import files, storage

SUFFIX = ".npz"


def save_checkpoint(env: AmcEnv, path: pathlib.Path) -> None:
    """Saves the episode's model, without building it."""
    network = env.masked_model.structure.network
    state = {
        "plan": env.plan.to_json(),
        "input": [network.specs[tensor].shape[1:] for tensor in network.inputs],
        "weight": env.masked_model.narrow_weights(),
    }
    storage.save_state(path, state)


def load_checkpoint(path: files.PathLike) -> tuple[keras.Model, Plan]:
    """The narrow model and the plan of an episode, from a search's folder."""
    path = pathlib.Path(path).expanduser().with_suffix(SUFFIX)
    arrays = storage.load_state(path)
    plan = Plan.from_json(str(arrays.get("plan")), f"The plan in {path}")
    shapes = [tuple(x.tolist()) for x in storage.section(arrays, "input").values()]
    full = model_files.load_file(path.parent / run_folder.INITIAL)
    structure = discovery.find_groups(tracer.trace_at(full, shapes))
    model = rebuild.rebuild(structure, planning.edits_of(structure, plan)).model
    model.set_weights(list(storage.section(arrays, "weight").values()))
    return model, plan
