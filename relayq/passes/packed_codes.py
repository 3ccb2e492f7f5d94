"""Keep 8-bit weights compressed under a float conv: a `weight_only` layer's, or an imported model's."""

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Node
from relayq.graph.packed import Packed, Packing, whole_words
from relayq.passes.commute import is_zero
from relayq.passes.matrices import Compressed, Matrix


def with_packed_codes(conv: Node) -> Node | None:
    """The same conv on packed weights, if they are symmetric int8 with a scale for each filter."""
    x, weights, fill = conv.inputs
    if x.op == "dequantize" or weights.op != "dequantize" or weights.rank > conv.rank:
        return None
    codes, scale, zero = weights.inputs
    scale = b.with_rank(scale, weights.rank)
    matrix = Matrix.of(conv.with_inputs([x, codes, fill]))
    symmetric_by_filter = codes.dtype == "int8" and is_zero(zero) and max(scale.shape[1:]) == 1
    if not (symmetric_by_filter and matrix and matrix.shrinks(8)):
        return None
    packing = Packing(8, matrix.filters, matrix.depth, whole_words(matrix.depth))
    rows = matrix.values.reshape(matrix.sets, matrix.filters, -1).view(np.uint8) ^ packing.middle
    words = np.stack([packing.pack_codes(each) for each in rows])
    # The scales are float32, so they multiply the result.
    ones = np.stack([packing.pack_scales(np.ones((matrix.filters, 1)))] * matrix.sets)
    product = Compressed(Packed(packing, (b.const(words), b.const(ones))), 1.0).apply(conv, conv.info)
    return b.mul(product, b.reshape(scale, (-1,)))
