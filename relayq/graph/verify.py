"""The rules of the graph, and their check. With RELAYQ_VERIFY=1, as in the tests, it follows every pass."""

import functools
import os
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any

from relayq.graph.build import common_shape
from relayq.graph.node import Graph, Node
from relayq.graph.ops import OPS, Kind, kind

_HOST_OPS = frozenset({"input", "const", "opaque", "item", "counted"})
_MARKERS = frozenset({"float_begin", "float_end"})
_COMPOUND = frozenset({"fma", "exp2_gate", "erf_gate", "narrow", "quantize", "dequantize"})


class Form(Enum):
    """The ops that a graph may hold, at each stage of its way."""

    LIFTED = frozenset(OPS) - {"kernel"}
    ANNOTATED = LIFTED - _MARKERS
    SIMULATED = ANNOTATED - {"mark"}
    FUSED = (
        _HOST_OPS | _MARKERS | {"layer", "scan", "scatter", "arange", "routine", "attention", "mark", "after"}
    )
    PLAIN = (
        SIMULATED
        - {"layer", "scan", "attention", "strided", "pool", "packed_matmul", "packed_gather"}
        - _COMPOUND
    )
    PLANNED = _HOST_OPS | {"kernel"}


class BrokenGraph(AssertionError):
    pass


def gives[**P](form: Form) -> Callable[[Callable[P, Graph]], Callable[P, Graph]]:
    """Declare the form of a pass's result."""

    def declare(function: Callable[P, Graph]) -> Callable[P, Graph]:
        @functools.wraps(function)
        def verified(*arguments: P.args, **options: P.kwargs) -> Graph:
            return verify(function(*arguments, **options), form)

        return verified if os.environ.get("RELAYQ_VERIFY") else function

    return declare


def verify(graph: Graph, form: Form) -> Graph:
    for node in graph.nodes:
        if node.op not in form.value:
            raise BrokenGraph(f"{node} may not be in a graph that is {form.name.lower()}")
        if fault := _fault_in_attributes(node) or _fault_in_types(node):
            raise BrokenGraph(f"{node} on {list(node.inputs)}: {fault}")
    return graph


def _fault_in_attributes(node: Node) -> str:
    op = OPS[node.op]
    if missing := op.attrs.keys() - node.attrs.keys():
        return f"it lacks {sorted(missing)}"
    declared = {**op.attrs, **op.optional}
    for name, value in node.attrs.items():
        if name not in declared or not _is_of_type(value, declared[name]):
            return f"it may not have {name}={value!r}"
    return ""


def _is_of_type(value: Any, declared: Any) -> bool:
    if typing.get_origin(declared) is tuple:
        return isinstance(value, tuple) and all(_is_of_type(x, typing.get_args(declared)[0]) for x in value)
    return isinstance(value, declared)


def _fault_in_types(node: Node) -> str:
    if kind(node) is Kind.ELEMENTWISE:
        fits = common_shape(*(x.shape for x in node.inputs)) == node.shape
        return "" if fits else "its operands do not broadcast to its shape"
    if kind(node) is Kind.VIEW:
        keeps_size = node.op not in ("reshape", "transpose") or node.size == node.inputs[0].size
        return "" if keeps_size and node.dtype == node.inputs[0].dtype else "it changes the size or the type"
    if node.op in ("conv", "pool"):
        data = node.inputs[0]
        fits = (data.shape[0], *node.attrs["window"].output(data.shape[1:-1])) == node.shape[:-1]
        return "" if fits else "its window does not give its shape"
    if node.op in ("layer", "kernel"):
        declared = node.attrs[node.op].inputs
        return "" if declared == tuple(x.type for x in node.inputs) else f"it was made for {declared}"
    return ""
