"""Wrap TIR as the TE operation that both hosts compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import te

from relayq.graph.node import TensorType
from relayq.graph.sizes import is_open
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory, index
from relayq.kernels.tir import Expr, T
from relayq.runtime.inputs import BAD_VALUE


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    results: Sequence[tuple[Sequence[Expr], str]],
    raises: bool,
    write: Callable[[Builder, Sequence[Memory]], None],
) -> list[te.Tensor]:
    """`results` are shapes and types. `write` is given a memory for each input and then for each result.

    One that `raises` does so if `k.refused` is set: at the end, when all threads are done and all scratch
    memory has been given back.
    """
    described = [*((each.shape, str(each.dtype)) for each in inputs), *results]
    memories = [
        Memory(tir.buffer(shape, dtype, f"buffer{i}"), dtype, len(shape))
        for i, (shape, dtype) in enumerate(described)
    ]
    k = Builder("global")
    if raises:
        k.refused = k.allocate(1, "int32", "refused")
        k.store(k.refused, 0, index(0))
    with k.scope():
        write(k, memories)
    if k.refused:
        with k.when(k.refused.load(0) != 0):
            k.emit(tir.raised(BAD_VALUE))
    body, buffers = k.finish(), [memory.buffer for memory in memories]
    tensors = te.extern(
        [tuple(shape) for shape, _ in results],
        list(inputs),
        lambda *_: body,
        name=name.replace(".", "_"),
        dtype=[dtype for _, dtype in results],
        in_buffers=buffers[: len(inputs)],
        out_buffers=buffers[len(inputs) :],
    )
    return tensors if isinstance(tensors, list) else [tensors]


def unknown_shape(tensor: TensorType) -> list[Expr]:
    """With a new variable for each open size, which TVM reads from the tensor that is passed."""
    return [T.Var("extent", "int64") if is_open(n) else n for n in tensor.shape]


def open_placeholders(tensors: Sequence[TensorType]) -> list[te.Tensor]:
    return [te.placeholder(unknown_shape(x), x.dtype, f"input{i}") for i, x in enumerate(tensors)]


def empty_tensor(inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The result of a `counted` node. The host gives it its shape, and there is nothing to write."""
    return extern(
        "counted", inputs, [([T.Var("count", "int64"), 0], "int32")], False, lambda k, memories: None
    )
