"""Multiply-accumulates in a TensorFlow graph, its functions and its loops.

Static shapes settle nearly everything, so that nothing large has to run. A tensor is
computed only if a loop's length, a branch or an open shape depends on it.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

# A protocol buffer, and a tensor that is computed when it is asked for.
NodeDef = Any
Lazy = Callable[[], Any]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_IFS = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
_SHAPE_READERS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
# A loop that runs this long is taken to have no end on these inputs.
_MOST_ITERATIONS = 100_000


def count(function: Callable[[list[Any]], Any], inputs: list[Any]) -> int:
    """See `macs.count`."""
    traced = tf.function(lambda *xs: function(list(xs)), autograph=False)
    concrete = traced.get_concrete_function(*map(tf.TensorSpec.from_tensor, inputs))
    graph = concrete.graph.as_graph_def(add_shapes=True)
    body = _Body(
        _Library(concrete.graph, graph.library.function),
        graph.node,
        parameters=[x.op.name for x in concrete.inputs],
        shapes=[],
        results=[x.name for x in concrete.outputs],
    )
    values = [*inputs, *concrete.captured_inputs]
    return _Run(body, [functools.partial(tf.identity, x) for x in values]).macs()


class _Library:
    """A graph's functions, and the signatures of its operations."""

    def __init__(self, graph: tf.Graph, functions: Sequence[Any]) -> None:
        self.signature = graph.op_def_for_type
        self.bodies = {
            each.signature.name: _Body(
                self,
                each.node_def,
                [x.name for x in each.signature.input_arg],
                each.attr["_input_shapes"].list.shape,
                [each.ret[x.name] for x in each.signature.output_arg],
            )
            for each in functions
        }

    def called_by(self, node: NodeDef) -> list["_Body"]:
        """The functions that a node may call."""
        names = [node.op]
        for value in node.attr.values():
            names += [value.func.name, *(each.name for each in value.list.func)]
        return [self.bodies[name] for name in names if name in self.bodies]


class _Body:
    """The nodes of a graph or a function, with the names of what goes in and out."""

    def __init__(
        self,
        library: _Library,
        nodes: Sequence[NodeDef],
        parameters: Sequence[str],
        shapes: Sequence[Any],
        results: Sequence[str],
    ) -> None:
        self.library = library
        self.nodes = {node.name: node for node in nodes}
        self.parameters = parameters
        self.results = results
        self._shapes = dict(zip(parameters, shapes, strict=False))

    @functools.cached_property
    def costly(self) -> list[NodeDef]:
        """The needed nodes that multiply matrices, or call a function that does."""
        needed, waiting = set[str](), list(self.results)
        while waiting:
            name = waiting.pop().split(":")[0]
            if name in self.nodes and name not in needed:
                needed.add(name)
                if self.nodes[name].op not in _SHAPE_READERS:
                    waiting += self.nodes[name].input
        return [
            node
            for name, node in self.nodes.items()
            if name in needed
            and (
                node.op in _FORMULAS
                or any(body.costly for body in self.library.called_by(node))
            )
        ]

    @functools.cached_property
    def readers(self) -> dict[str, NodeDef]:
        """A node that takes each node's output as its first input."""
        nodes = (node for node in self.nodes.values() if node.input)
        return {node.input[0].split(":")[0]: node for node in nodes}

    def locate(self, tensor: str) -> tuple[NodeDef, int]:
        """The node and the output of `node`, `node:1` or `node:argument:1`."""
        name, *rest = tensor.split(":")
        node = self.nodes[name]
        index = int(rest[-1]) if rest else 0
        if len(rest) == 2 and node.op not in self.library.bodies:
            for argument in self.library.signature(node.op).output_arg:
                if argument.name == rest[0]:
                    break
                index += _length(node, argument) or 1
        elif len(rest) == 2:
            outputs = self.library.signature(node.op).output_arg
            index = [argument.name for argument in outputs].index(rest[0])
        return node, index

    def static_shape(self, tensor: str) -> tf.TensorShape:
        """What the graph says of a tensor's shape."""
        if tensor.split(":")[0] not in self.nodes:
            return tf.TensorShape(self._shapes.get(tensor))
        node, index = self.locate(tensor)
        shapes = node.attr["_output_shapes"].list.shape
        return tf.TensorShape(shapes[index] if shapes else None)


class _Run:
    """One run of a body, which computes only the tensors that are asked for."""

    def __init__(self, body: _Body, arguments: Sequence[Lazy]) -> None:
        self.body = body
        self._arguments = dict(zip(body.parameters, arguments, strict=True))
        self._outputs: dict[str, list[Lazy]] = {}

    def macs(self) -> int:
        """The multiply-accumulates of the whole run."""
        return sum(
            _FORMULAS[node.op](self, node)
            if node.op in _FORMULAS
            else sum(run.macs() for run in self._calls(node))
            for node in self.body.costly
        )

    def shape(self, tensor: str) -> list[int]:
        """A tensor's shape, with no size left open."""
        static = self.body.static_shape(tensor)
        return list(static if static.is_fully_defined() else self.value(tensor).shape)

    def value(self, tensor: str) -> Any:
        """A tensor's value."""
        if tensor in self._arguments:
            return self._arguments[tensor]()
        node, index = self.body.locate(tensor)
        if node.name not in self._outputs:
            self._outputs[node.name] = self._compute(node)
        return self._outputs[node.name][index]()

    def results(self) -> list[Lazy]:
        """What the body returns."""
        return self._lazy(self.body.results)

    def _lazy(self, tensors: Sequence[str]) -> list[Lazy]:
        data = (tensor for tensor in tensors if not tensor.startswith("^"))
        return [functools.cache(functools.partial(self.value, x)) for x in data]

    def _calls(self, node: NodeDef) -> Iterator["_Run"]:
        """The runs of functions that a node makes."""
        bodies, inputs = self.body.library.bodies, self._lazy(node.input)
        if node.op in _LOOPS:
            condition, step = (bodies[node.attr[x].func.name] for x in ("cond", "body"))
            for _ in range(_MOST_ITERATIONS):
                if not _Run(condition, inputs).results()[0]():
                    return
                yield (run := _Run(step, inputs))
                inputs = run.results()
            raise ValueError("it has a loop that does not end")
        if node.op in _IFS:
            branch = "then_branch" if inputs.pop(0)() else "else_branch"
            name = node.attr[branch].func.name
        elif node.op in _CASES:
            branches, index = node.attr["branches"].list.func, int(inputs.pop(0)())
            name = branches[index if 0 <= index < len(branches) else -1].name
        else:
            name = node.attr["f"].func.name if node.op in _CALLS else node.op
        yield _Run(bodies[name], inputs)

    def _compute(self, node: NodeDef) -> list[Lazy]:
        results = self._lazy(node.input)
        if not self.body.library.called_by(node):
            signature = self.body.library.signature(node.op)
            values = _execute(node, signature, [x() for x in results])
            return [lambda x=x: x for x in values]  # type: ignore[misc]
        for run in self._calls(node):
            results = run.results()
            if node.op in _LOOPS:  # In order, or the last step would recurse into all.
                for result in results:
                    result()
        return results


def _length(node: NodeDef, argument: Any) -> int | None:
    """How many tensors an argument of an operation has. None if it is no list."""
    if argument.number_attr:
        return node.attr[argument.number_attr].i
    if argument.type_list_attr:
        return len(node.attr[argument.type_list_attr].list.type)
    return None


def _execute(node: NodeDef, signature: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs one operation eagerly."""
    if node.op == "Const":
        value = node.attr["value"].tensor
        return [tf.constant(tf.make_ndarray(value), tf.as_dtype(value.dtype))]
    operation, remaining = getattr(tf.raw_ops, node.op), iter(inputs)
    # The inputs come first, under other names than in the signature.
    names = list(inspect.signature(operation).parameters)
    arguments = {x: _attribute(node.attr[x]) for x in names if x in node.attr}
    for name, argument in zip(names, signature.input_arg, strict=False):
        length = _length(node, argument)
        arguments[name] = (
            next(remaining)
            if length is None
            else list(itertools.islice(remaining, length))
        )
    return tf.nest.flatten(operation(**arguments))


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return [x for _, values in value.list.ListFields() for x in values]
    return getattr(value, kind)


def _matmul(run: _Run, node: NodeDef) -> int:
    flag = "adj_x" if node.op.startswith("Batch") else "transpose_a"
    summed = run.shape(node.input[0])[-2 if node.attr[flag].b else -1]
    return math.prod(run.shape(node.name)) * summed


def _sparse_matmul(run: _Run, node: NodeDef) -> int:
    return run.shape(node.input[1])[0] * run.shape(node.name)[-1]


def _einsum(run: _Run, node: NodeDef) -> int:
    terms = node.attr["equation"].s.decode().split("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, tensor in zip(terms, node.input, strict=False):
        shape = run.shape(tensor)
        before, _, after = term.partition("...")
        # Axes under the dots are numbered from the right, as they broadcast.
        dots = range(len(before) + len(after) - len(shape), 0)
        axes: list[str | int] = [*before, *dots, *after]
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 0))
    return math.prod(sizes.values()) if len(terms) > 1 else 0


def _undilated(run: _Run, node: NodeDef) -> int:
    """The size of a convolution's output.

    TensorFlow dilates by moving positions into the batch. That pads them, and the
    `BatchToSpaceND` after the convolution crops them again.
    """
    reader = run.body.readers.get(node.name)
    if reader is not None and reader.op == "Squeeze":  # In one dimension.
        reader = run.body.readers.get(reader.name)
    crops = reader is not None and reader.op == "BatchToSpaceND"
    return math.prod(run.shape((reader if reader and crops else node).name))


def _convolution(run: _Run, node: NodeDef) -> int:
    return _undilated(run, node) * math.prod(run.shape(node.input[1])[:-1])


def _depthwise(run: _Run, node: NodeDef) -> int:
    return _undilated(run, node) * math.prod(run.shape(node.input[1])[:-2])


def _transposed(run: _Run, node: NodeDef) -> int:
    kernel, source = (run.shape(tensor) for tensor in node.input[1:3])
    return math.prod(source) * math.prod(kernel[:-1])


def _cudnn_rnn(run: _Run, node: NodeDef) -> int:
    """One layer in one direction, as Keras uses it on a GPU."""
    *steps, inputs = run.shape(node.input[0])
    units = run.shape(node.input[1])[-1]
    gates = {b"lstm": 4, b"gru": 3}.get(node.attr["rnn_mode"].s, 1)
    return math.prod(steps) * (inputs + units) * gates * units


def _foreign(run: _Run, node: NodeDef) -> int:
    raise ValueError(f"it runs code outside TensorFlow's graph ({node.op})")


_FORMULAS: Mapping[str, Callable[[_Run, NodeDef], int]] = {
    name: formula
    for formula, names in {
        _matmul: "MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
        _sparse_matmul: "SparseTensorDenseMatMul",
        _einsum: "Einsum XlaEinsum",
        _convolution: "Conv Conv2D Conv3D",
        _depthwise: "DepthwiseConv2dNative",
        _transposed: "Conv2DBackpropInput Conv3DBackpropInputV2",
        _cudnn_rnn: "CudnnRNN CudnnRNNV2 CudnnRNNV3",
        _foreign: """PyFunc PyFuncStateless EagerPyFunc
            XlaCallModule XlaConv XlaConvV2 XlaDot XlaDotV2""",
    }.items()
    for name in names.split()
}
