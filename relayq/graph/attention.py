"""Attention over a cache, as one op: `softmax(scale * queries . keys + bias) . values`.

    queries        [samples, tokens, heads, depth]
    keys, values   [samples, new, groups, depth]      neighbouring heads share a group
    bias           [samples, heads, tokens, past + new], where any but the last may be 1
    past keys and past values   [samples, groups, past, depth]

The result is `[samples, tokens, heads, depth]`. Once the op works `in_place`, its last two inputs are the
state (see `runtime/pages.py`) and the place of its cache in a page, and it adds the new tokens to that state.
"""

from dataclasses import dataclass

import numpy as np

from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.codec import storable
from relayq.graph.node import LayerInfo, Node, TensorType


@storable
@dataclass(frozen=True)
class Attention:
    scale: float
    zero_if_nan: bool = False
    """A row of weights that would be NaN, as when all its keys are masked, gives zeros."""
    stored: str = "float32"
    """The type that keys and values are rounded to."""
    in_place: bool = False


def attend(inputs: list[Node], attention: Attention, info: LayerInfo | None = None) -> Node:
    queries, _, values, *_ = inputs
    result = TensorType((*queries.shape[:3], values.shape[-1]), "float32")
    return Node(
        "attention", tuple(inputs), result, {"attention": attention} | ({"info": info} if info else {})
    )


def reference(node: Node, *arrays: np.ndarray) -> np.ndarray:
    attention: Attention = node.attrs["attention"]
    assert not attention.in_place, "it changes its state, which no reference can"
    queries, new_keys, new_values, bias, past_keys, past_values = arrays

    def by_head(past: np.ndarray, new: np.ndarray) -> np.ndarray:
        whole = np.concatenate([past, new.swapaxes(1, 2)], 2).astype(attention.stored)
        return np.repeat(whole.astype("float64"), queries.shape[2] // new.shape[2], 1)

    scores = queries.swapaxes(1, 2) @ by_head(past_keys, new_keys).swapaxes(2, 3) * attention.scale + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    if attention.zero_if_nan:
        weights = np.nan_to_num(weights)
    return (weights @ by_head(past_values, new_values)).swapaxes(1, 2)


def in_primitives(node: Node) -> Node:
    attention: Attention = node.attrs["attention"]
    queries, new_keys, new_values, bias, past_keys, past_values = node.inputs
    samples, _, heads, _ = queries.shape

    def by_head(past: Node, new: Node) -> Node:
        whole = b.concat([past, compose.move_axis(new, 1, 2)], 2)
        _, groups, *matrix = whole.shape
        rounded = b.reshape(b.cast(b.cast(whole, attention.stored), "float32"), (samples, groups, 1, *matrix))
        return b.reshape(
            b.broadcast(rounded, (samples, groups, heads // groups, *matrix)), (samples, heads, *matrix)
        )

    keys = compose.move_axis(by_head(past_keys, new_keys), 2, 3)
    scores = b.mul(compose.ordered_matmul(compose.move_axis(queries, 1, 2), keys), attention.scale)
    weights = compose.softmax(b.add(scores, bias))
    if attention.zero_if_nan:
        weights = b.elementwise("select", compose.is_nan(weights), 0.0, weights)
    return compose.move_axis(compose.ordered_matmul(weights, by_head(past_values, new_values)), 1, 2)
