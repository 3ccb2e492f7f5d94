"""The rules that turn ONNX ops into primitives. Importing this package fills `call.RULES`."""

from relayq.onnx_io.rules import (
    arithmetic,
    attention,
    compressed,
    contrib,
    dynamic,
    indexing,
    layers,
    logic,
    movement,
    quantized,
    random,
    recurrent,
    sampling,
    selection,
    sequences,
    signals,
)

__all__ = [
    "arithmetic",
    "attention",
    "compressed",
    "contrib",
    "dynamic",
    "indexing",
    "layers",
    "logic",
    "movement",
    "quantized",
    "random",
    "recurrent",
    "sampling",
    "selection",
    "sequences",
    "signals",
]
