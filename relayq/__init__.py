"""Fast, accurate int8 quantization for Apache TVM. docs/api.md describes these names.

Each is imported on first use, so that the command line and `load` start without a compiler.
"""

import importlib
from typing import Any

from relayq import hosts
from relayq.errors import RelayqError
from relayq.hosts import autoload

__version__ = "0.1.0"

_NAMES = {
    "config": ("QConfig", "current_qconfig", "qconfig"),
    "api": (
        *("annotate", "build", "calibrate", "findings", "float_begin", "float_end", "from_onnx", "layers"),
        *("partition_conversions", "prerequisite_optimize", "quantize", "realize", "register_rule"),
        *("compress_weights", "to_stock_ops"),
    ),
    "stock": ("partition", "quantize_context", "register_annotate_function", "register_partition_function"),
    "numerics": ("fake_quantize",),
    "evaluation.run": ("evaluate",),
    "data": ("Preprocessing", "open_dataset"),
    "export": ("export_qdq",),
    "tuning.api": ("apply_log", "tune"),
    "runtime.model": ("load",),
    "runtime.cuda.streams": ("cuda_stream",),
    "runtime.generate": ("generate",),
    "runtime.stream": ("StreamFull",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = ["RelayqError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'relayq' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"relayq.{_MODULES[name]}"), name)
    except ImportError:
        hosts.current()  # If TVM is what is missing or broken, this says how to mend it.
        raise


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


autoload.install()
