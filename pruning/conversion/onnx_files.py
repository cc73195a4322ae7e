"""ONNX files, by Keras's exporter and with what its converter lacks."""

import logging
import pathlib
from typing import Any

import numpy as np

from unitprune.conversion import graphs
from unitprune.graph.groups.structure import Structure
from unitprune.inputs.examples import Chunk
from unitprune.utils import checks


def write(
    structure: Structure, path: pathlib.Path, sample: Chunk, batch_size: int | None
) -> None:
    """Writes a model's file."""
    import onnx

    names = graphs.input_names(structure)
    structure = graphs.exportable(structure, in_float32=True)
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It logs errors for operations that are mended.
    try:
        with graphs.plain_convolutions(structure.model):
            graphs.write(structure, names, path, "onnx", sample, batch_size)
    except OSError:
        raise
    except Exception as error:  # The converter can raise anything.
        raise refusal(checks.cause(error)) from error
    finally:
        logger.setLevel(level)
    model = onnx.load(path)
    if missing := _mend(model.graph):
        raise refusal(f"it has no operator for {checks.listing(sorted(missing))}")
    onnx.save(model, path)


def refusal(cause: str) -> ValueError:
    """The error for a model that ONNX cannot hold."""
    return ValueError(
        f"ONNX cannot hold this model: {cause.rstrip('.')}. Try another format."
    )


def _mend(graph: Any) -> set[str]:
    """Rewrites `Erfc`, which exact GELU has. Returns the other unknown operators."""
    import onnx

    nodes, missing = [], set()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):  # The body of a loop or a branch.
                missing |= _mend(attribute.g)
        if node.op_type == "Erfc":
            nodes += _erfc(node.input[0], node.output[0])
            continue
        nodes.append(node)
        if not onnx.defs.has(node.op_type, node.domain):
            missing.add(node.op_type)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return missing


def _erfc(x: str, result: str) -> list[Any]:
    from onnx import helper, numpy_helper

    one, erf = f"{result}_one", f"{result}_erf"
    value = numpy_helper.from_array(np.ones((), np.float32))
    return [
        helper.make_node("Constant", [], [one], value=value),
        helper.make_node("Erf", [x], [erf]),
        helper.make_node("Sub", [one, erf], [result]),
    ]
