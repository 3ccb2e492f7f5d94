"""Building blocks for 8-bit graphs made by hand, in the manner of MXNet's quantized operators.

They take and return expressions of the installed TVM; a NumPy array is a constant. A quantized tensor is
its codes and two thresholds, which are numbers or float32 expressions of one element:

    int8, int32   symmetric: the largest code stands for the larger of |min| and |max|
    uint8         the codes span min to max, widened to hold 0 and shifted so that 0 is exact
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq import hosts
from relayq.config import check_choice
from relayq.errors import RelayqError
from relayq.graph import Graph, LayerInfo, Node, Window, compose
from relayq.graph import build as b
from relayq.graph.node import post_order
from relayq.graph.ops import value_of
from relayq.numerics.scheme import SMALLEST_SCALE
from relayq.passes.annotate import MAX_DEPTH

__all__ = ["Quantized", "dequantize", "quantize", "quantized_conv", "quantized_dense", "requantize"]

# The largest float32 below 2^31.
_INT32_LIMIT = 2.0**31 - 128


class Quantized(NamedTuple):
    """Any `(codes, min, max)` serves as one."""

    codes: Any
    min: Any
    max: Any


def quantize(data: Any, min: Any = None, max: Any = None, dtype: str = "int8") -> Quantized:
    """Round floats to "int8" or "uint8", saturating. Without thresholds, they are measured at run time."""
    block = _BlockGraph()
    return block.rounded(
        b.cast(block.tensor("data", data, ("float32", "float16")), "float32"), min, max, dtype
    )


def dequantize(data: Sequence[Any]) -> Any:
    """The float32 values that int8, uint8 or int32 codes stand for."""
    block = _BlockGraph()
    return block.expressions(block.quantized("data", data, (*b.INT8_TYPES, "int32")).real())[0]


def requantize(data: Sequence[Any], min: Any = None, max: Any = None, dtype: str = "int8") -> Quantized:
    """Narrow sums to 8 bits, over calibrated thresholds or else over those that are measured at run time."""
    block = _BlockGraph()
    return block.rounded(block.quantized("data", data, (*b.INT8_TYPES, "int32")).real(), min, max, dtype)


def quantized_conv(
    data: Sequence[Any],
    weights: Sequence[Any],
    bias: Sequence[Any] | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
) -> Quantized:
    """The exact int32 sums of a conv of any rank, plus the bias rounded to their scale.

    `padding` is one amount, one for each axis, or all those before and then all those after. `layout` is by
    default channel-first ("NCHW"), and `kernel_layout` follows it: "OIHW" for "NCHW", "OHWI" for "NHWC".
    """
    block = _BlockGraph()
    x, filters = block.quantized("data", data, b.INT8_TYPES), block.quantized("weights", weights, ("int8",))
    rank = x.codes.rank - 2
    if rank < 1 or filters.codes.rank != x.codes.rank:
        raise RelayqError(
            f"Data {x.codes.shape} and weights {filters.codes.shape} need one rank, of 3 or more."
        )
    layout = layout or "NC" + "ABEFGDHW"[-rank:]
    spatial = layout.replace("N", "").replace("C", "")
    kernel_layout = kernel_layout or layout.replace("N", "O").replace("C", "I")
    order = _axes("layout", layout, f"N{spatial}C", rank)
    x = x._replace(codes=b.transpose(x.codes, order))
    kernel = b.transpose(filters.codes, _axes("kernel_layout", kernel_layout, f"O{spatial}I", rank))
    sides = _each_axis("padding", padding, 2 * rank, least=0)
    window = Window.of(
        kernel.shape[1:-1],
        _each_axis("strides", strides, rank),
        _each_axis("dilation", dilation, rank),
        list(zip(sides[:rank], sides[rank:], strict=True)),
    )
    info = LayerInfo(f"conv{rank}d", shape=filters.codes.shape, precision="int8")
    sums = block.sums(x, filters._replace(codes=kernel), bias, window, groups, info)
    return block.result(sums._replace(codes=b.transpose(sums.codes, np.argsort(order).tolist())))


def quantized_dense(
    data: Sequence[Any], weights: Sequence[Any], bias: Sequence[Any] | None = None, *, flatten: bool = False
) -> Quantized:
    """`data @ weights.T` as `quantized_conv` sums. With `flatten`, all of a sample is one row."""
    block = _BlockGraph()
    x, filters = block.quantized("data", data, b.INT8_TYPES), block.quantized("weights", weights, ("int8",))
    if filters.codes.rank != 2 or not x.codes.rank:
        raise RelayqError(
            f"Data must be [..., depth], and weights [filters, depth], not {filters.codes.shape}."
        )
    leading = x.codes.shape[: 1 if flatten else -1]
    rows = x._replace(codes=b.reshape(x.codes, (math.prod(leading), -1)))
    info = LayerInfo("dense", shape=filters.codes.shape, precision="int8")
    sums = block.sums(rows, filters, bias, Window.of(()), 1, info)
    return block.result(sums._replace(codes=b.reshape(sums.codes, (*leading, -1))))


class _Codes(NamedTuple):
    """The real values are `(codes - zero) * scale`."""

    codes: Node
    scale: Node
    zero: Node

    def real(self) -> Node:
        if self.codes.dtype == "int32":
            return b.mul(b.cast(self.codes, "float32"), self.scale)
        return b.dequantize(*self)


class _BlockGraph:
    """One block's graph. Its inputs stand for the caller's expressions."""

    def __init__(self) -> None:
        self.host = hosts.current()
        self.operands: dict[Node, Any] = {}

    def tensor(self, name: str, value: Any, dtypes: Sequence[str]) -> Node:
        if isinstance(value, np.ndarray | np.generic):
            node = b.const(value, "float32" if value.dtype == "float64" else None)
        elif declared := self.host.type_of(value):
            node = b.placeholder(name, declared.shape, declared.dtype)
            self.operands[node] = value
        else:
            raise RelayqError(f"{name} must be a NumPy array, or a TVM expression of a fixed shape.")
        if node.dtype not in dtypes:
            raise RelayqError(f"{name} must be {' or '.join(dtypes)}, not {node.dtype}.")
        return node

    def thresholds(self, name: str, *bounds: Any) -> list[Node]:
        given = [np.float32(each) if isinstance(each, numbers.Real) else each for each in bounds]
        low, high = (self.tensor(f"A threshold of {name}", each, ("float32",)) for each in given)
        if low.size != 1 or high.size != 1:
            raise RelayqError(f"The thresholds of {name} must be single numbers.")
        if (
            low.is_const
            and high.is_const
            and not -math.inf < low.value.item() <= high.value.item() < math.inf
        ):
            raise RelayqError(f"The thresholds of {name} must be finite with min <= max, not {bounds}.")
        return [b.reshape(low, ()), b.reshape(high, ())]

    def quantized(self, name: str, given: Sequence[Any], dtypes: Sequence[str]) -> _Codes:
        if not isinstance(given, tuple | list) or len(given) != 3:
            raise RelayqError(f"{name} must be (codes, min, max), as `quantize` returns.")
        codes = self.tensor(name, given[0], dtypes)
        low, high = self.thresholds(name, *given[1:])
        return _Codes(codes, *_grid(low, high, codes.dtype))

    def rounded(self, x: Node, low: Any, high: Any, dtype: str) -> Quantized:
        check_choice("dtype", dtype, b.INT8_TYPES)
        if low is None and high is None:
            bounds = [b.reshape(b.reduce(kind, b.reshape(x, (-1,)), [0]), ()) for kind in ("min", "max")]
        else:
            bounds = self.thresholds("the result", low, high)
        scale, zero = _grid(bounds[0], bounds[1], dtype)
        return self.result(_Codes(b.quantize(x, scale, zero, dtype, _limits(dtype)[0]), scale, zero))

    def sums(
        self,
        x: _Codes,
        filters: _Codes,
        bias: Sequence[Any] | None,
        window: Window,
        groups: int,
        info: LayerInfo,
    ) -> _Codes:
        """On channel-last operands."""
        channels, (count, *_, depth) = x.codes.shape[-1], filters.codes.shape
        if depth * groups != channels or count % groups:
            raise RelayqError(
                f"Weights {info.shape} in {groups} group(s) do not fit {channels} input channels."
            )
        if min(window.output(x.codes.shape[1:-1]), default=1) < 1:
            raise RelayqError(f"The window {window.span} is larger than the padded data. Pad it more.")
        if window.taps * depth > MAX_DEPTH:
            raise RelayqError(f"A sum of over {MAX_DEPTH} products could overflow int32. Split the layer.")
        zero, scale = b.narrow(x.zero, x.codes.dtype), b.mul(x.scale, filters.scale)
        sums = b.conv(x.codes, filters.codes, window, groups, zero, info)
        if x.codes.dtype == "uint8":
            zeros = b.broadcast(zero, (1, *window.size, channels))
            sums = b.integer("isub", sums, b.conv(zeros, filters.codes, Window.of(window.size), groups))
        if bias is not None:
            real = self.quantized("bias", bias, ("int8", "int32")).real()
            if real.shape != (count,):
                raise RelayqError(f"bias must have one value for each of {count} filters, not {real.shape}.")
            steps = compose.clip(b.elementwise("round", b.div(real, scale)), -_INT32_LIMIT, _INT32_LIMIT)
            sums = b.integer("iadd", sums, b.cast(steps, "int32"))
        return _Codes(sums, scale, b.const(0, "float32"))

    def result(self, x: _Codes) -> Quantized:
        """Thresholds that depend on no expression come back as numbers."""
        bounds = [b.mul(b.sub(code, x.zero), x.scale) for code in _limits(x.codes.dtype)]
        if self.operands.keys() & set(post_order(bounds)):
            return Quantized(*self.expressions(x.codes, *bounds))
        return Quantized(*self.expressions(x.codes), *(float(value_of(bound)) for bound in bounds))

    def expressions(self, *results: Node) -> list[Any]:
        return self.host.inline(Graph(tuple(self.operands), results), list(self.operands.values()))


def _limits(dtype: str) -> tuple[int, int]:
    largest = int(np.iinfo(dtype).max)
    return (0 if dtype == "uint8" else -largest), largest


def _grid(low: Node, high: Node, dtype: str) -> tuple[Node, Node]:
    """The scale and zero point for a pair of thresholds."""
    below, above = compose.relu(b.mul(low, -1.0)), compose.relu(high)
    span = b.add(below, above) if dtype == "uint8" else b.maximum(below, above)
    scale = b.maximum(b.div(span, _limits(dtype)[1]), SMALLEST_SCALE ** (2 if dtype == "int32" else 1))
    return scale, b.elementwise("round", b.div(below, scale)) if dtype == "uint8" else b.const(0, "float32")


def _axes(name: str, layout: str, wanted: str, rank: int) -> list[int]:
    if sorted(layout) != sorted(wanted) or len(set(layout)) != rank + 2 or len(layout) != rank + 2:
        raise RelayqError(
            f"{name} must name each of {rank + 2} axes once, as {wanted!r} does, not {layout!r}."
        )
    return [layout.index(letter) for letter in wanted]


def _each_axis(name: str, given: int | Sequence[int], count: int, least: int = 1) -> list[int]:
    values = np.ravel(given)
    if (
        values.dtype.kind != "i"
        or len(values) not in (1, count, count // (2 - least))
        or values.min() < least
    ):
        raise RelayqError(
            f"{name} must be one integer of at least {least}, or one for each axis, not {given!r}."
        )
    return np.resize(values, count).tolist()
