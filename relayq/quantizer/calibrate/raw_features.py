"""Without data, find the layers whose inputs one measured range cannot hold.

Features such as a year, a pressure and a latitude differ in size and vary little about large means. A range
that spans them all rounds the variation away. The weights give them away, since a scaler was folded into
them.
"""

from collections.abc import Iterator

import numpy as np

from relayq.graph.node import Graph, Node
from relayq.quantizer.calibrate.guard import REASON
from relayq.quantizer.calibrate.network import Network, QuantizedLayer

RAW_FEATURES = f"{REASON}: its weights suggest raw features, which need a dataset"

# Channels whose weights differ by this factor are in different units.
UNEQUAL_WEIGHTS = 16
# A bias of this size is there to cancel a large mean: trained layers give results of about 1.
LARGE_BIAS = 8


def raw_feature_readers(network: Network) -> Iterator[int]:
    """The `order` of each such layer. Only those that read no other layer can be."""
    for layer in network.layers:
        is_first = layer.has_filters and network.tensors[layer.operands[0]].producer is None
        if not is_first or layer.options.calibrate_mode != "auto":
            continue
        if _has_unequal_channels(layer) or _bias_size(layer.node, network.graph) > LARGE_BIAS:
            yield layer.order


def _has_unequal_channels(layer: QuantizedLayer) -> bool:
    assert layer.weights is not None
    sizes = np.linalg.norm(layer.weights.reshape(-1, layer.weights.shape[-1]), axis=0)
    used = sizes[sizes > 0]
    return used.size > 1 and bool(used.max() > UNEQUAL_WEIGHTS * used.min())


def _bias_size(conv: Node, graph: Graph) -> float:
    """That of its typical filter."""
    biases = [user.inputs[1] for user in graph.users[conv] if user.op == "add" and user.inputs[1].is_const]
    return max((float(np.median(np.abs(bias.value))) for bias in biases), default=0.0)
