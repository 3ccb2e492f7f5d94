"""How often each channel of a layer's data is not zero. It changes speed, and never a result."""

from collections.abc import Iterator

import numpy as np

from relayq.graph.node import Graph
from relayq.graph.ops import OPS, evaluate
from relayq.graph.sizes import symbols_in
from relayq.passes.simplify import without
from relayq.quantizer.calibrate.activations import Static, is_never_negative
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.input_rows import InputRows
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer

Firing = dict[Place, tuple[int, ...]]

# Data that fires more often than this, on average, has no words to skip.
MOST_FIRING = 0.75
FEWEST_FILTERS = 64
# Noise fires fewer channels than real data does. This power of its shares is about theirs.
FROM_NOISE = 0.8
# A guess is not worth more time and memory than so many values take.
MOST_VALUES = 2**27


def measure_firing(network: Network, decisions: Decisions, rounded: InputRows) -> Firing:
    shares = {}
    for layer in _wide_convs(network):
        (rows,), data = rounded.rows(layer), decisions.data(layer)
        if len(rows):
            values = rows.reshape(len(rows), layer.node.inputs[0].shape[-1], -1)
            has_zero_point = data.grid.zero != 0 if isinstance(data, Static) else (values < 0).any()
            shares[layer.place] = np.where(has_zero_point, 1, (values != 0).mean(axis=(0, 2)))
    return _in_percent(shares)


def guess_firing(network: Network) -> Firing:
    """Without data. Which channels seldom fire after a relu is much the same on noise as on photos."""
    layers = [x for x in _wide_convs(network) if is_never_negative(x.node.inputs[0].inputs[0])]
    graph = without(network.graph.with_outputs(x.node.inputs[0] for x in layers), "mark")
    graph = graph.at({symbol: symbol.typical for symbol in symbols_in([x.type for x in graph.inputs])})
    sources = [x for x in graph.nodes if x.op == "input"]
    can_run = all(OPS[x.op].reference or x.op == "input" for x in graph.nodes)
    if not can_run or any(x.dtype != "float32" for x in sources) or any(x.is_open for x in graph.nodes):
        return {}
    if sum(x.size for x in graph.nodes) > MOST_VALUES:
        return {}
    try:
        tensors = evaluate(Graph(tuple(sources), graph.outputs), *(_noise(x.shape) for x in sources))
    except IndexError:  # The noise has become an index.
        return {}
    fired = {x.place: each.reshape(-1, each.shape[-1]) > 0 for x, each in zip(layers, tensors, strict=True)}
    return _in_percent({place: x.mean(axis=0) ** FROM_NOISE for place, x in fired.items() if len(x)})


def _wide_convs(network: Network) -> Iterator[QuantizedLayer]:
    for layer in network.layers:
        if layer.has_filters and layer.groups == 1 and layer.node.shape[-1] >= FEWEST_FILTERS:
            yield layer


def _in_percent(shares: dict[Place, np.ndarray]) -> Firing:
    sparse = {place: each for place, each in shares.items() if each.mean() <= MOST_FIRING}
    return {place: tuple(np.rint(100 * each).astype(int).tolist()) for place, each in sparse.items()}


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    """Of unit variance. As in a photo, each frequency has an amplitude of one over itself."""
    white = np.random.default_rng(0).standard_normal(shape)
    if white.size < 2:
        return white.astype("float32")
    frequencies = np.sqrt(sum(np.square(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"))))
    pink = np.fft.ifftn(np.fft.fftn(white) / np.maximum(frequencies, 1 / max(shape))).real
    return (pink / pink.std()).astype("float32")
