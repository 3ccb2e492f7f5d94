"""The public functions. Each lifts a module to a graph, runs passes on it, and lowers it again."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relayq import hosts
from relayq.config import QConfig, current_qconfig
from relayq.errors import RelayqError
from relayq.files import PathLike
from relayq.graph import Graph, LayerInfo
from relayq.graph.state import with_state
from relayq.hosts.lifting import FLOAT_TYPES, Call, Value
from relayq.passes import annotate as annotation
from relayq.passes import realize as realization
from relayq.passes.layer_table import layer_table, number_layers
from relayq.passes.partition import split_conversions
from relayq.passes.simplify import simplify
from relayq.shapes import Constant

if TYPE_CHECKING:
    from relayq.library import Library
    from relayq.quantizer.findings import Findings

logger = logging.getLogger("relayq")

State = Mapping[str, str | int]


def from_onnx(
    path: Any,
    shapes: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    state: State | None = None,
) -> Any:
    """A float IRModule from an ONNX file or `ModelProto`, with its weights bound.

    `shapes` fixes what the file leaves open: an input's shape by its name, or a symbolic size by its own.
    `constants` binds inputs to values, by name. `state` names the output that each of some inputs takes in
    the next call of a stream.
    """
    if constants:
        shapes = {**(shapes or {}), **{name: Constant(value) for name, value in constants.items()}}
    return hosts.current().lower(_read_onnx(path, shapes, state))


def _read_onnx(path: Any, shapes: Mapping[str, Any] | None, state: State | None = None) -> Graph:
    host = hosts.current()
    from relayq.onnx_io.stateful import read_with_state

    return read_with_state(path, shapes, host, state)


def quantize(mod: Any, params: Any = None, dataset: Any = None) -> Any:
    """The module in 8 bits, under the current `qconfig`. With no dataset, it measures ranges as it runs."""
    host, config = hosts.current(), current_qconfig()
    if config.do_simulation and config.partition_conversions != "disabled":
        raise RelayqError("A simulation has no conversions to partition. Leave out one of the two options.")
    graph = _calibrated(annotation.annotate(host.lift(mod, params), config), config, dataset)
    if config.do_simulation:
        return host.lower(graph)
    graph = realization.realize(graph)
    if config.partition_conversions == "disabled":
        return host.lower(graph)
    return host.lower_stages(
        graph, split_conversions(graph, config.partition_conversions == "fully_integral")
    )


def compress_weights(
    mod: Any,
    dtype: str = "int4",
    group_size: int | None = None,
    dataset: Any = None,
    *,
    params: Any = None,
    shapes: Mapping[str, Any] | None = None,
    symmetric: bool = False,
    ratio: float = 1.0,
    embeddings: str | None = None,
    awq: bool = True,
    error_feedback: bool = True,
    max_divergence: float | None = None,
    state: State | None = None,
) -> Any:
    """The module with int8 or int4 weights and float activations. docs/weights.md describes the options.

    `mod` may be the path of an ONNX file, with its `shapes`: the float weights are then never all in memory.
    """
    host = hosts.current()
    from relayq.quantizer.compress.options import Options
    from relayq.quantizer.compress.pipeline import compress

    options = Options(dtype, group_size, symmetric, ratio, embeddings, awq, error_feedback, max_divergence)
    is_file = isinstance(mod, str | os.PathLike)
    if (params if is_file else shapes) is not None:
        raise RelayqError("`params` goes with a module, and `shapes` with the path of an ONNX file.")
    graph = _read_onnx(mod, shapes, state) if is_file else with_state(host.lift(mod, params), state)
    graph, dataset = _opened(graph, dataset)
    return host.lower(compress(graph, options, current_qconfig(), dataset, host.compile_opaque))


def annotate() -> Any:
    """The pass that numbers the layers, applies the skip lists, and marks what to store in 8 bits."""
    return module_pass("relayq.annotate", annotation.annotate)


def calibrate(dataset: Any = None) -> Any:
    """The pass that chooses ranges and rounds the weights. Its result simulates 8 bits in float."""

    def run(graph: Graph, config: QConfig) -> Graph:
        if any(row.precision != "int8" and not row.reason for row in layer_table(graph)):
            raise RelayqError("calibrate() needs the marks that annotate() leaves. Run that pass first.")
        return _calibrated(graph, config, dataset)

    return module_pass("relayq.calibrate", run)


def realize() -> Any:
    """The pass that turns the simulation into integer layers."""
    return module_pass("relayq.realize", lambda graph, config: realization.realize(graph))


def module_pass(name: str, function: Callable[[Graph, QConfig], Graph]) -> Any:
    """A `tvm.transform.Pass`. It follows the `qconfig` that it runs in, or else the one it was made in."""
    host, made_in = hosts.current(), current_qconfig()
    import tvm

    def run(mod: Any, context: Any) -> Any:
        runs_in = current_qconfig()
        return host.lower(function(host.lift(mod), made_in if runs_in == QConfig() else runs_in))

    return tvm.transform.module_pass(run, opt_level=0, name=name)


def _calibrated(graph: Graph, config: QConfig, dataset: Any) -> Graph:
    opaque = hosts.current().compile_opaque
    from relayq.quantizer import calibrate as calibration

    table = layer_table(graph)
    if all(row.precision.startswith("float") for row in table):
        why = "relayq.layers says why" if table else "it has no convolution, dense layer or matmul"
        logger.warning("Nothing was quantized, and the model stays in float: %s.", why)
    graph, dataset = _opened(graph, dataset)
    graph, found = calibration.calibrate(graph, config, dataset, opaque)
    return replace(graph, attrs={**graph.attrs, "findings": found})


def _opened(graph: Graph, dataset: Any) -> tuple[Graph, Any]:
    """The dataset as whole calls, and a graph that remembers how its images are prepared."""
    from relayq.data import Images, open_dataset
    from relayq.data.text import is_text
    from relayq.quantizer import whole_calls

    if is_text(dataset, [node.name for node in graph.inputs]):
        return graph, whole_calls.text_calls(graph, Path(dataset))
    if isinstance(dataset, str | os.PathLike) and all(node.type for node in graph.inputs):
        dataset = open_dataset(dataset, {node.name: node.tensor for node in graph.inputs})
    if isinstance(dataset, Images):
        graph = replace(graph, attrs={**graph.attrs, "preprocessing": asdict(dataset.reader.preprocessing)})
    return graph, whole_calls.with_state_filled_in(graph, dataset, hosts.current().compile_opaque)


def prerequisite_optimize(mod: Any, params: Any = None) -> Any:
    """Bind the weights, which the three passes cannot do, and fold batch norms and constants."""
    host = hosts.current()
    return host.lower(simplify(number_layers(host.lift(mod, params))))


def partition_conversions(mod: Any, quantized_dtypes: Any = None, ensure_fully_integral: bool = False) -> Any:
    """Split a quantized module into `quantize_inputs`, `quantized_main` and `dequantize_outputs`.

    `quantized_dtypes` is accepted as stock TVM's argument; here they are always the integer types.
    """
    host = hosts.current()
    graph = host.lift(mod)
    return host.lower_stages(graph, split_conversions(graph, ensure_fully_integral))


def to_stock_ops(mod: Any, params: Any = None) -> Any:
    """The same network in TVM's own integer ops, for a backend that matches those (BYOC)."""
    host = hosts.current()
    return host.lower(host.lift(mod, params), stock=True)


def layers(mod: Any, params: Any = None) -> list[LayerInfo]:
    """The layer table: a row for each weighted layer, convolutions first."""
    return layer_table(hosts.current().lift(mod, params))


def findings(mod: Any) -> "Findings | None":
    """What calibration measured and decided, or None if the module was not calibrated."""
    hosts.current()
    from relayq.hosts import encoding

    return encoding.stored_attributes(mod).get("findings")


def float_begin(expression: Any) -> Any:
    """Every layer that reads this value, up to a `float_end`, stays in float."""
    return hosts.current().float_marker("float_begin", expression)


def float_end(expression: Any) -> Any:
    return hosts.current().float_marker("float_end", expression)


def register_rule(
    op: str, function: Callable[[Call], Value | None] | None = None, dtypes: Sequence[str] = FLOAT_TYPES
) -> Any:
    """Teach relayq an op, by writing it with `relayq.graph.build` and `compose`. Also a decorator.

    The rule replaces any other for that op, and returns None to leave a call to TVM.
    """
    hosts.current()
    import tvm

    from relayq.hosts import rules

    name = op.removeprefix("relax.")
    if not {name, f"relax.{name}"} & set(map(str, tvm.ir.Op.list_op_names())):
        raise RelayqError(f"TVM has no op named {op!r}. Register the op before its rule.")
    register = rules.rule(name, dtypes=dtypes)
    return register(function) if function else register


def build(
    mod: Any,
    target: Any = "cpu",
    log: PathLike | None = None,
    params: Any = None,
    *,
    state: State | None = None,
    tensor_cores: bool = True,
) -> "Library":
    """Compile a module, quantized or float, with the best records of a tuning `log` if there is one."""
    host = hosts.current()
    from relayq import library

    return library.Library(with_state(host.lift(mod, params), state), target, log, tensor_cores)
