"""The rules that turn ONNX ops into primitives. Importing this package fills `call.RULES`."""

from relayq.onnx_io.rules import (
    arithmetic,
    contrib,
    indexing,
    layers,
    logic,
    movement,
    quantized,
    recurrent,
    sequences,
)

__all__ = [
    "arithmetic",
    "contrib",
    "indexing",
    "layers",
    "logic",
    "movement",
    "quantized",
    "recurrent",
    "sequences",
]
