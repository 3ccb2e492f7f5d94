"""Calls of relayq's ops in Relax, and Relax's types as the graph's."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relayq.graph import Node, TensorType
from relayq.graph.sizes import is_open
from relayq.hosts.lifting import Type
from relayq.hosts.relax.symbols import SizeReader
from relayq.system import release

PREFIX = "relax.relayq."
"""TVM prints an op as a Relax op only if its name starts with "relax."."""


_building = threading.RLock()


@contextlib.contextmanager
def function_scope(builder: Any, name: str, variables: Sequence[Any]) -> Iterator[None]:
    """`builder.function`, which keeps one stack of open functions for all threads."""
    with _building, builder.function(name, list(variables)):
        yield


def own_call(op: str, operands: Sequence[Any], **attributes: str) -> Any:
    return relax.Call(tvm.ir.Op.get(PREFIX + op), list(operands), attributes)


def op_name(expression: Any) -> str:
    is_op_call = isinstance(expression, relax.Call) and isinstance(expression.op, tvm.ir.Op)
    return str(expression.op.name) if is_op_call else ""


def own_op(expression: Any) -> str:
    """For a call of `relayq.conv`, "conv"; "" for anything that is not a call of relayq's."""
    name = op_name(expression)
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else ""


def attributes(call: Any) -> dict[str, str]:
    return {} if call.attrs is None else {str(name): str(value) for name, value in call.attrs.items()}


def is_tensor_constant(expression: Any) -> bool:
    return isinstance(expression, tvm.ir.GenericConst) and isinstance(expression.ty, relax.TensorType)


def fixed_type(declared: Any) -> Type:
    """None if it has open sizes."""
    return SizeReader().type(declared)


def relax_type(tensor: TensorType) -> Any:
    """Of one with open sizes, only the rank: a type rule cannot know the function's variables."""
    if is_open(tensor.shape):
        return relax.TensorType(ndim=len(tensor.shape), dtype=tensor.dtype)
    return relax.TensorType(tensor.shape, tensor.dtype)


def constant(node: Node) -> Any:
    data = tvm.runtime.tensor(np.asarray(node.value, order="C"))
    release(node.value)
    return relax.const(data, node.dtype)
