"""What it costs to take a layer out of 8 bits, in multiply-adds."""

import math
from collections.abc import Mapping, Sequence

from relayq.graph.sizes import typical
from relayq.quantizer.calibrate.network import QuantizedLayer

# Reading or writing a float costs about as much time as this many multiply-adds.
MOVE_COST = 16
# A multiply-add in float takes the time of so many more in 8 bits.
FLOAT_EXTRA = 3
# Rounding an input to 16 bits pays from so many products for each value that is rounded.
WEIGHT_ONLY_SIZE = 128
# The time that such a layer loses, as a share of what it would lose in float. With few pixels it mostly waits
# for its weights, which are no larger than before.
WEIGHT_ONLY_PRICE, FEW_PIXELS, FEW_PIXELS_PRICE = 1 / 3, 8, 0.1


class Prices:
    """By the layers' `order`. Those that suit it keep 8-bit weights, if any `may_keep_weights`."""

    def __init__(self, layers: Mapping[int, Sequence[QuantizedLayer]], may_keep_weights: bool) -> None:
        self.weight_only = {
            order
            for order, (layer, *others) in layers.items()
            if may_keep_weights and not others and _suits_weight_only(layer)
        }
        self._layers = layers
        self.macs = {order: sum(typical(x.info.macs) for x in each) for order, each in layers.items()}
        self._moves = {order: MOVE_COST * sum(map(_values_moved, each)) for order, each in layers.items()}
        self.cost = {order: self.macs[order] + self._moves[order] for order in layers}
        """The time that each takes."""

    def float_macs(self, order: int) -> float:
        """The multiply-adds that cost as much time in float as this layer will, once it is out of 8 bits."""
        if order not in self.weight_only:
            return self.macs[order]
        waits_for_weights = typical(math.prod(self._layers[order][0].node.shape[:-1])) <= FEW_PIXELS
        return self.macs[order] * (FEW_PIXELS_PRICE if waits_for_weights else WEIGHT_ONLY_PRICE)

    def slowdown(self, order: int) -> float:
        """The share by which the network's time then grows."""
        return (FLOAT_EXTRA * self.float_macs(order) + self._moves[order]) / sum(self.cost.values())


def _values_moved(layer: QuantizedLayer) -> int:
    return typical(layer.node.size + sum(x.size for x in layer.node.inputs))


def _suits_weight_only(layer: QuantizedLayer) -> bool:
    if not layer.has_filters or layer.groups > 1:
        return False
    filters, *depth = layer.node.inputs[1].shape
    return min(filters, math.prod(depth)) >= WEIGHT_ONLY_SIZE
