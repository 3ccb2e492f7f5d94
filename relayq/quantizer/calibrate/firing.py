"""How often each channel of a layer's data is not zero. It changes speed, and never a result."""

import numpy as np

from relayq.quantizer.calibrate.activations import Static
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.input_rows import InputRows
from relayq.quantizer.calibrate.network import Network, Place

# Data that fires more often than this, on average, has no words to skip.
MOST_FIRING = 0.75
FEWEST_FILTERS = 64


def measure_firing(
    network: Network, decisions: Decisions, rounded: InputRows
) -> dict[Place, tuple[int, ...]]:
    firing = {}
    for layer in network.layers:
        if not layer.has_filters or layer.groups > 1 or layer.node.shape[-1] < FEWEST_FILTERS:
            continue
        (rows,), data = rounded.rows(layer), decisions.data(layer)
        if not len(rows):
            continue
        values = rows.reshape(len(rows), layer.node.inputs[0].shape[-1], -1)
        has_zero_point = data.grid.zero != 0 if isinstance(data, Static) else (values < 0).any()
        shares = np.where(has_zero_point, 1, (values != 0).mean(axis=(0, 2)))
        if shares.mean() <= MOST_FIRING:
            firing[layer.place] = tuple(np.rint(100 * shares).astype(int).tolist())
    return firing
