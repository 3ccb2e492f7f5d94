"""Run graphs on this machine at once, kernel by kernel. Calibration uses it to look inside a network.

Each call runs on its caller's thread alone. Callers share out whole samples, which never wait for each other.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm

from relayq.errors import RelayqError
from relayq.graph import sizes
from relayq.graph.conditions import CONDITIONS, misfit
from relayq.graph.node import Graph, Node, TensorType
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.extern import extern, open_placeholders, unknown_shape
from relayq.kernels.kernel import Kernel, Knobs
from relayq.kernels.planner import plan
from relayq.kernels.size_checks import symbol_values
from relayq.runtime import manifest
from relayq.runtime.inputs import BAD_VALUE

Opaque = Callable[[Node], Callable[..., Any]]
Planner = Callable[[Graph, Any], Graph]

# The oldest compiled kernels are dropped beyond this many.
CACHE_SIZE = 2048
KERNELS_A_MODULE = 32


_compiled: dict[tuple[Kernel, str], Callable[..., None]] = {}
_lock = threading.Lock()


class BadValue(RelayqError):
    """A kernel met a value that it cannot take."""


def native_target() -> Any:
    """A virtual machine may hide features that its model of CPU has."""
    options: dict[str, Any] = {"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())}
    features = map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(options)))
    if hidden := sorted(name for name in features if manifest.missing_flags(manifest.cpu_flags([name]))):
        options["mattr"] = [f"-{name}" for name in hidden]
    return tvm.target.Target(options)


def compile_kernel(kernel: Kernel, target: Any, knobs: Knobs | None = None) -> Callable[..., None]:
    """A function of TVM tensors: the inputs, the result, and for an open kernel its `_sizer` before that."""
    return tir.compile_functions({"kernel": _tensors(kernel, knobs)}, target)["kernel"]


def _sizer(kernel: Kernel) -> TensorType:
    """An empty tensor, whose shape gives the kernel's symbols their values."""
    return TensorType((*map(sizes.of_atom, kernel.symbols), 0), "int32")


def _tensors(kernel: Kernel, knobs: Knobs | None = None, threaded: bool = True) -> list[Any]:
    if not kernel.symbols:
        return kernel.tensors(knobs, threaded)
    inputs, result = open_placeholders([*kernel.inputs, _sizer(kernel)]), kernel.layer.result
    values = symbol_values([_sizer(kernel)], [inputs[-1].shape])

    def write(k: Builder, memories: Sequence[Memory]) -> None:
        k.emit(kernel.statement([*memories[:-2], memories[-1]], values, knobs, threaded, k.refused))

    return [
        *inputs,
        *extern(kernel.name, inputs, [(unknown_shape(result), result.dtype)], kernel.raises, write),
    ]


def _compile_kernels(kernels: Iterable[Kernel], target: Any) -> dict[Kernel, Callable[..., None]]:
    """Those that are not in the cache are compiled together, which spreads the cost of a module."""
    machine = str(target)
    with _lock:
        found = {kernel: _compiled.get((kernel, machine)) for kernel in kernels}
        functions = {kernel: function for kernel, function in found.items() if function}
        missing = [kernel for kernel in found if kernel not in functions]
        for first in range(0, len(missing), KERNELS_A_MODULE):
            named = {f"relayq_kernel{i}": x for i, x in enumerate(missing[first : first + KERNELS_A_MODULE])}
            tensors = {name: _tensors(kernel, threaded=False) for name, kernel in named.items()}
            # TVM's checks of each argument are slow to compile. `_on_device` stands in for them.
            with tvm.transform.PassContext(config=tir.NO_ARGUMENT_CHECKS):
                module = tir.compile_functions(tensors, target)
            for name, kernel in named.items():
                functions[kernel] = _compiled[kernel, machine] = module[name]
        while len(_compiled) > CACHE_SIZE:
            del _compiled[next(iter(_compiled))]
        return functions


def _call_numpy(function: Callable[[np.ndarray], np.ndarray], x: Any, result: Any) -> None:
    """An opaque node's `numpy` function runs as a kernel does. It only borrows its argument."""
    result.copyfrom(function(np.from_dlpack(x)))


class _Call:
    """The values of the symbols in one call, and the `spare` tensors of each type."""

    def __init__(self, graph: Graph, spare: dict[Any, list[Any]]) -> None:
        self.spare, self.conditions = spare, graph.attrs.get(CONDITIONS, ())
        self.values: dict[sizes.Symbol, int] = {}

    def take_sizes(self, node: Node, value: Any) -> Any:
        """Learn from a value that no kernel made, and return it."""
        if node.is_open and (found := sizes.bind([node.shape], [value.shape])).keys() - self.values.keys():
            self.values = found | self.values
            if reason := misfit(self.conditions, self.values):
                raise RelayqError(f"A sample of the dataset does not fit the model: {reason}.")
        return value

    def shape(self, declared: tuple[int, ...]) -> tuple[int, ...]:
        shape = (
            tuple(sizes.evaluate(n, self.values.__getitem__) for n in declared) if self.values else declared
        )
        if math.prod(shape) > sizes.LARGEST:
            raise RelayqError(
                f"A sample of the dataset makes a tensor of shape {shape}, with over 2^30 elements."
            )
        return shape


class CompiledGraph:
    """Called with an array for each input, it returns a new array for each output."""

    def __init__(self, planned: Graph, results: int, target: Any, opaque: Opaque | None) -> None:
        """Its `results` are the last so many outputs."""
        self.graph, self._results = planned, planned.outputs[len(planned.outputs) - results :]
        self.device = tvm.cuda() if target.kind.name == "cuda" else tvm.cpu()
        self.constants = {x: tir.to_device(x.value, self.device) for x in self.graph.nodes if x.is_const}
        kernels = _compile_kernels((x.attrs["kernel"] for x in self.graph.nodes if x.op == "kernel"), target)
        self.functions: dict[Node, Callable[..., Any]] = {}
        for node in self.graph.nodes:
            if node.op == "kernel":
                self.functions[node] = kernels[node.attrs["kernel"]]
            elif "numpy" in node.attrs:
                self.functions[node] = partial(_call_numpy, node.attrs["numpy"])
            elif node.op == "opaque":
                assert opaque, f"{node} needs a host to run it"
                self.functions[node] = opaque(node)
        last_user = {source: node for node in self.graph.nodes for source in node.inputs}
        self.last_user = {
            source: node for source, node in last_user.items() if source not in self.graph.outputs
        }
        self.spare: dict[Any, list[Any]] = {}

    def __call__(self, *arrays: np.ndarray, known: Mapping[sizes.Symbol, int] = {}) -> list[np.ndarray]:
        """Raises BadValue if a kernel refuses what it is given. `known` has sizes that no input shows."""
        try:
            return self._evaluate(arrays, known)
        except (RuntimeError, ValueError) as error:
            if BAD_VALUE in str(error):
                raise BadValue(f"On a sample of the dataset, {BAD_VALUE}. Remove or repair it.") from None
            raise

    def _evaluate(self, arrays: Sequence[np.ndarray], known: Mapping[sizes.Symbol, int]) -> list[np.ndarray]:
        values: dict[Node, Any] = {**self.constants, **dict(zip(self.graph.inputs, arrays, strict=True))}
        call = _Call(self.graph, {} if self.graph.is_open else self.spare)
        call.values |= known
        for node in self.graph.inputs:
            call.take_sizes(node, values[node])
        for node in self.graph.nodes:
            if node not in values:
                values[node] = self._run(node, [values[source] for source in node.inputs], call)
            for source in set(node.inputs):
                if self.last_user.get(source) is node:
                    value = values.pop(source)
                    if source.op == "kernel" or "numpy" in source.attrs:
                        call.spare.setdefault(source.type, []).append(value)
        return [self._to_numpy(values[node], own=node.op == "kernel") for node in self._results]

    def _run(self, node: Node, inputs: Sequence[Any], call: _Call) -> Any:
        if node.op == "item":
            return call.take_sizes(node, inputs[0][node.attrs["index"]])
        if node.op == "counted":
            return call.take_sizes(node, np.empty(self._to_numpy(inputs[0]), node.dtype))
        if node.op == "opaque" and "numpy" not in node.attrs:
            return call.take_sizes(node, self.functions[node](*map(self._to_numpy, inputs)))
        try:  # One step, since several threads may be running the graph.
            result = call.spare[node.type].pop()
        except LookupError:
            result = tir.empty(call.shape(node.shape), node.dtype, self.device)
        operands = [
            self._on_device(source, value, call) for source, value in zip(node.inputs, inputs, strict=True)
        ]
        if node.op == "kernel" and node.attrs["kernel"].symbols:
            operands.append(tir.empty(call.shape(_sizer(node.attrs["kernel"]).shape), "int32", self.device))
        self.functions[node](*operands, result)
        return result

    def _on_device(self, node: Node, value: Any, call: _Call) -> Any:
        """An array comes from the caller or the host, so its type is not certain."""
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if (value.shape, value.dtype) != (call.shape(node.shape), node.dtype):
            raise TypeError(f"{node} was given {value.dtype}{list(value.shape)}")
        return tir.to_device(np.asarray(value), self.device)

    def _to_numpy(self, value: Any, own: bool = False) -> Any:
        if own and self.device == tvm.cpu():
            return np.from_dlpack(value)
        return value.numpy() if hasattr(value, "numpy") else value


def compile_graph(
    graph: Graph, opaque: Opaque | None = None, target: Any = None, planner: Planner = plan
) -> CompiledGraph:
    """`opaque` compiles a node that only the host can run. Compiled kernels are shared between graphs."""
    target = target or native_target()
    return CompiledGraph(planner(graph, target), len(graph.outputs), target, opaque)
