"""One ONNX node as a rule sees it, and the table of rules.

Rules compute in float32: float16 and bool operands are widened to it on the way in (a bool to 0 or 1), and
results are narrowed on the way out. The casts between two rules then cancel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from onnx import helper

from relayq.graph import LayerInfo, Node
from relayq.graph import build as b
from relayq.graph.integers import TYPES as INTEGERS
from relayq.graph.rules import Declined, RuleTable
from relayq.graph.sizes import LARGEST, whole
from relayq.onnx_io.shape_arithmetic import Ratio

WIDENED = ("float16", "bool")


class Context(Protocol):
    is_nested: bool
    counts: dict[Node, Node]
    blocked: dict[tuple[Node, int], Any]
    """The `compressed.Blocks` behind a dequantized matrix, by that and the axis that they run along."""

    def any_input(self) -> Node: ...

    def count(self, value: Node, at_most: int = LARGEST) -> int: ...

    def positive_places(self, flags: Node) -> Node: ...

    def widen(self, x: Node) -> Node: ...

    def known(self, x: Node) -> np.ndarray: ...

    def sizes_as_tensor(self, values: np.ndarray, dtype: str) -> Node: ...

    def apply(self, op: str, *inputs: Node, **attrs: Any) -> Node: ...


@dataclass(frozen=True)
class OnnxCall:
    """`attrs` includes the defaults of the model's `opset`. `sources` has None for an input left out.

    `wanted` says of each output whether anything reads it: exporters also name those that nothing does.
    """

    op: str
    name: str
    opset: int
    attrs: Mapping[str, Any]
    sources: Sequence[Node | None]
    wanted: Sequence[bool]
    context: Context

    def has(self, position: int) -> bool:
        return position < len(self.sources) and self.sources[position] is not None

    def source(self, position: int) -> Node:
        """An input exactly as the model has it."""
        node = self.sources[position]
        assert node is not None, f"input {position} is missing"
        return node

    def tensor(self, position: int) -> Node:
        """An input that kernels can move: float32 or integer."""
        node = self.context.widen(self.source(position))
        if node.dtype not in ("float32", *INTEGERS) or not node.size:
            raise Declined
        return node

    def real(self, position: int) -> Node:
        node = self.tensor(position)
        if node.dtype != "float32":
            raise Declined
        return node

    def optional(self, position: int) -> Node | None:
        return self.real(position) if self.has(position) else None

    def constant(self, position: int, attribute: str = "") -> np.ndarray | None:
        """A parameter that older opsets give as `attribute`, and newer ones as an input. None if absent."""
        if attribute in self.attrs:
            return np.asarray(self.attrs[attribute])
        if not self.has(position):
            return None
        if not self.source(position).is_const:
            raise Declined
        return self.source(position).value

    def ints(self, position: int, attribute: str = "") -> list[int]:
        """Like `constant`, except that some of them may be open sizes."""
        is_input = self.has(position) and attribute not in self.attrs
        value = self.context.known(self.source(position)) if is_input else self.constant(position, attribute)
        if value is not None and any(isinstance(n, Ratio) for n in value.flat):
            raise Declined
        return [] if value is None else list(map(whole, value.ravel()))

    def extents(self, position: int, attribute: str = "") -> list[int]:
        """Like `ints`, except that some of them may depend on the data. Those cannot be negative."""

        def elements(x: Node) -> list[int]:
            with contextlib.suppress(Declined):
                return replace(self, sources=[x], attrs={}).ints(0)
            if x.op == "reshape" or (x.op == "concat" and x.rank == 1):
                return [n for piece in x.inputs for n in elements(piece)]
            if x.is_open or x.dtype not in INTEGERS:
                raise Declined
            flat = b.reshape(x, (x.size,))
            return [
                self.context.count(b.slice_axis(flat, 0, i, i + 1) if x.size > 1 else x)
                for i in range(x.size)
            ]

        is_input = self.has(position) and attribute not in self.attrs
        return elements(self.source(position)) if is_input else self.ints(position, attribute)

    def only_first_output(self) -> None:
        if any(self.wanted[1:]):
            raise Declined

    def info(self, op: str, weights: Node) -> LayerInfo:
        precision = "float16" if self.source(0).dtype == "float16" else "float32"
        return LayerInfo(op, self.name, weights.shape, precision=precision, nested=self.context.is_nested)


Convert = Callable[[OnnxCall], Node | Sequence[Node]]


RULES = RuleTable()
rule = RULES.rule


def narrowed(x: Node, dtype: str) -> Node:
    """The inverse of `Context.widen`. A cast to bool is only a note: no kernel makes it."""
    return b.cast(x, dtype) if dtype in WIDENED else x


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
