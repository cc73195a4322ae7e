"""Reads and edits a LiteRT file, through the classes generated from its schema."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from unitprune.conversion import graphs

# Kernels read weights in place, some of them with vector instructions.
_ALIGNMENT = 16
_OPERATORS = {
    code: name
    for name, code in inspect.getmembers(schema.BuiltinOperator)
    if name.isupper()
}


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        offset: int = super().Pack(builder)
        return offset


class Model:
    """A file with one signature."""

    def __init__(self, content: bytes) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        (self._signature,) = self._model.signatureDefs
        self._graph = self._model.subgraphs[self._signature.subgraphIndex]

    def to_bytes(self) -> bytes:
        """The file's content."""
        self._model.buffers = [_AlignedBuffer(x.data) for x in self._model.buffers]
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def operators(self) -> list[str]:
        """The kinds of operator that a runtime must have, such as `CONV_2D`."""
        return sorted(
            {
                code.customCode.decode()
                if code.customCode
                else _OPERATORS[_number(code)]
                for code in self._model.operatorCodes
            }
        )

    def order_ends(self, input_names: Sequence[str]) -> None:
        """Gives inputs and outputs Keras's order, for callers that go by position."""
        inputs, outputs = (
            {entry.name.decode(): entry.tensorIndex for entry in entries}
            for entries in (self._signature.inputs, self._signature.outputs)
        )
        self._graph.inputs = [inputs[name] for name in input_names]
        self._graph.outputs = [
            outputs[x] for x in graphs.in_output_order(list(outputs))
        ]

    def strip_names(self) -> None:
        """Drops the names of inner tensors, which take kilobytes of flash."""
        for graph in self._model.subgraphs:
            ends = {*graph.inputs, *graph.outputs}
            for index, tensor in enumerate(graph.tensors):
                tensor.name = tensor.name if index in ends else None

    def normalize_input(self, name: str, mean: np.ndarray, std: np.ndarray) -> None:
        """Puts `(x - mean) / std`, in float, before all that reads an input."""
        graph = self._graph
        (x,) = (
            e.tensorIndex for e in self._signature.inputs if e.name.decode() == name
        )
        centred, result = (
            self._like(x, f"{name}/{y}") for y in ("centred", "normalized")
        )
        for operator in graph.operators:
            operator.inputs = [
                result if each == x else each for each in operator.inputs
            ]
        graph.operators[:0] = [
            self._operator("Sub", [x, self._constant(f"{name}/mean", mean)], centred),
            self._operator(
                "Mul", [centred, self._constant(f"{name}/scale", 1 / std)], result
            ),
        ]

    def _like(self, index: int, name: str) -> int:
        tensor = copy.copy(self._graph.tensors[index])
        tensor.name, tensor.buffer = name.encode(), 0  # Buffer 0 is always empty.
        return _appended(self._graph.tensors, tensor)

    def _constant(self, name: str, values: np.ndarray) -> int:
        data = np.frombuffer(values.astype("<f4").tobytes(), np.uint8)
        tensor = schema.TensorT(
            shape=list(values.shape),
            type=schema.TensorType.FLOAT32,
            buffer=_appended(self._model.buffers, schema.BufferT(data)),
            name=name.encode(),
        )
        return _appended(self._graph.tensors, tensor)

    def _operator(self, kind: str, inputs: list[int], output: int) -> Any:
        number = getattr(schema.BuiltinOperator, kind.upper())
        code = schema.OperatorCodeT(deprecatedBuiltinCode=number, builtinCode=number)
        return schema.OperatorT(
            opcodeIndex=_appended(self._model.operatorCodes, code),
            inputs=inputs,
            outputs=[output],
            builtinOptionsType=getattr(schema.BuiltinOptions, f"{kind}Options"),
            builtinOptions=getattr(schema, f"{kind}OptionsT")(),
        )


def _number(code: Any) -> int:
    """The schema has two fields for it, of which the larger counts."""
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


def _appended(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1
