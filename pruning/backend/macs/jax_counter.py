"""Multiply-accumulates in a jaxpr.

Shapes settle nearly everything. Values are computed only for a `while` or a `cond`
that holds a product.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

# A jaxpr with its constants, one of its equations, and values computed when asked for.
Program = Any
Equation = Any
Lazy = Callable[[], Sequence[Any]]

# A loop that runs this long is taken to have no end on these inputs.
_MOST_ITERATIONS = 100_000


def count(function: Callable[[list[Any]], Any], inputs: list[Any]) -> int:
    """See `macs.count`."""
    return _macs(jax.make_jaxpr(function)(inputs), lambda: inputs)


def _macs(program: Program, arguments: Lazy) -> int:
    jaxpr = _without_constants(program)
    total, needed = 0, set(map(id, jaxpr.outvars))
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        if needed.isdisjoint(map(id, equation.outvars)):
            continue
        needed.update(map(id, equation.invars))
        if formula := _FORMULAS.get(equation.primitive.name):
            total += formula(equation)
        elif _is_costly(equation):
            operands = functools.partial(_operands, program, index, arguments)
            total += _nested(equation, functools.cache(operands))
    return total


def _without_constants(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def _programs(equation: Equation) -> Iterator[Program]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(each, "eqns"):
                yield each


def _is_costly(equation: Equation) -> bool:
    # `jax.image.resize` interpolates with matrices, where other backends do not.
    if equation.params.get("name") == "_resize":
        return False
    return equation.primitive.name in _FORMULAS or any(
        _is_costly(inner) for each in _programs(equation) for inner in each.eqns
    )


def _evaluate(program: Program, arguments: Sequence[Any], **changes: Any) -> list[Any]:
    jaxpr = _without_constants(program).replace(**changes)
    return jax.core.eval_jaxpr(jaxpr, getattr(program, "consts", ()), *arguments)


def _operands(program: Program, index: int, arguments: Lazy) -> list[Any]:
    """The values that go into one of a program's equations."""
    before, equation = program.eqns[:index], program.eqns[index]
    return _evaluate(program, arguments(), eqns=before, outvars=equation.invars)


def _nested(equation: Equation, operands: Lazy) -> int:
    """The count of an equation that runs other programs."""
    name, params = equation.primitive.name, equation.params
    if name == "while":
        return _while(params, list(operands()))
    if name == "cond":
        index, *rest = operands()
        return _macs(params["branches"][int(index)], lambda: rest)
    if name == "scan":
        whole = params["num_consts"] + params["num_carry"]

        def first_step() -> list[Any]:
            return [*operands()[:whole], *(x[0] for x in operands()[whole:])]

        return params["length"] * _macs(params["jaxpr"], first_step)
    return sum(_macs(each, operands) for each in _programs(equation))


def _while(params: Mapping[str, Any], operands: list[Any]) -> int:
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]
    total, state = 0, operands[second:]
    for _ in range(_MOST_ITERATIONS):
        if not _evaluate(params["cond_jaxpr"], [*operands[:first], *state])[0].any():
            return total
        arguments = [*operands[first:second], *state]
        total += _macs(params["body_jaxpr"], arguments.copy)
        state = _evaluate(params["body_jaxpr"], arguments)
    raise ValueError("it has a loop that does not end")


def _dot(equation: Equation) -> int:
    (summed, _), _ = equation.params["dimension_numbers"]
    left = equation.invars[0].aval.shape
    return equation.outvars[0].aval.size * math.prod(left[axis] for axis in summed)


def _convolution(equation: Equation) -> int:
    source, kernel = (each.aval.shape for each in equation.invars)
    result = equation.outvars[0].aval.shape
    source_axes, _, result_axes = equation.params["dimension_numbers"]
    # A transposed convolution is a plain one whose output is larger than its input.
    positions = (
        min(source[inner], result[outer])
        for inner, outer in zip(source_axes[2:], result_axes[2:], strict=True)
    )
    return result[result_axes[0]] * math.prod(positions) * math.prod(kernel)


def _foreign(equation: Equation) -> int:
    raise ValueError(f"it runs code outside JAX's graph ({equation.primitive.name})")


_FORMULAS: Mapping[str, Callable[[Equation], int]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    **dict.fromkeys(
        ("pure_callback", "io_callback", "ffi_call", "pallas_call", "call_tf"), _foreign
    ),
}
