"""Small host-free networks for the calibration tests, and the few steps that each test repeats.

They share their shapes, so that their kernels are compiled once.
"""

import numpy as np

from relayq.config import qconfig
from relayq.graph import build as b
from relayq.graph import compose
from relayq.graph.node import Graph, LayerInfo, Window
from relayq.graph.ops import evaluate
from relayq.numerics import relative_error
from relayq.passes.annotate import annotate
from relayq.passes.layer_table import layer_table
from relayq.quantizer.calibrate import calibrate

CHANNELS = 16
SHAPE = (1, 8, 8, CHANNELS)


def images(count, seed=0, shape=SHAPE):
    """Correlated channels with a mean, as real activations have."""
    rng = np.random.default_rng(seed)
    mixing = np.random.default_rng(99).standard_normal((4, shape[-1]))
    x = rng.standard_normal((count, *shape[1:-1], 4)) @ mixing / 2
    return (x + 0.3 * rng.standard_normal(x.shape) + 0.5).astype(np.float32)


def filters(seed, size=3, groups=1):
    shape = (CHANNELS, size, size, CHANNELS // groups)
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * (2 / np.prod(shape[1:])) ** 0.5


def conv(x, weights, name="", bias=0.1):
    size = weights.shape[1]
    window = Window.of([size] * 2, padding=[(size // 2, size // 2)] * 2)
    info = LayerInfo("conv2d", name, weights.shape)
    y = b.conv(x, b.const(weights, "float32"), window, CHANNELS // weights.shape[-1], info=info)
    return compose.relu(b.add(y, np.broadcast_to(bias, CHANNELS)))


def chain(*weights, shape=SHAPE):
    """conv, bias and relu for each set of weights. The layers are named c0, c1..."""
    x = y = b.placeholder("x", shape)
    for index, each in enumerate(weights):
        y = conv(y, each, f"c{index}")
    return Graph((x,), (y,))


def plain(depth=3):
    return chain(*map(filters, range(depth)))


def quantized(graph, dataset=None, **options):
    config = qconfig(**options)
    return calibrate(annotate(graph, config), config, dataset)


def run(graph, samples):
    batches = np.reshape(samples, (-1, *graph.inputs[0].shape))
    return np.concatenate([evaluate(graph, batch)[0] for batch in batches])


def error(graph, simulation, samples=None):
    """On samples that no test calibrates with."""
    samples = images(8, seed=1000) if samples is None else samples
    return relative_error(run(graph, samples), run(simulation, samples))


def precisions(graph):
    return [info.precision for info in layer_table(graph)]


def quantizers(graph):
    return [node for node in graph.nodes if node.op == "quantize"]


def weight_codes(graph):
    return [node.value for node in graph.nodes if node.is_const and node.dtype == "int8"]
