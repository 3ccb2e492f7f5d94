"""A kernel: a layer, the machine it is for, and the name of the generator that writes its TIR."""

from __future__ import annotations

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, Protocol

from tvm import te

from relayq.errors import RelayqError
from relayq.graph import codec
from relayq.graph.codec import storable
from relayq.graph.layer import Layer
from relayq.graph.node import Node, TensorType
from relayq.graph.sizes import Symbol, at, symbols_in, typical, usual_calls
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory, constant, index, one_of
from relayq.kernels.care import NO_CARE, Care
from relayq.kernels.extern import extern
from relayq.kernels.size_values import Values, with_size_values
from relayq.kernels.tir import Stmt

if TYPE_CHECKING:
    from relayq.kernels.loop import Loop

Knobs = Mapping[str, int]
Space = Mapping[str, tuple[int, ...]]

FLAG = TensorType((1,), "int32")
CONDITION = TensorType((1,), "float32")
GENERATION = "relayq_generation"
"""The function that returns the number of the generation of CPU that a module runs on."""

GENERATORS: dict[str, Generator] = {}


def import_backend(name: str) -> Any:
    """The package of the kernels whose names start as this one does, such as "cpu"."""
    return importlib.import_module(f"relayq.kernels.{name.partition('.')[0]}")


class Tiles(Protocol):
    """Independent parts of a kernel's work: `cpu.driver.TaskTiles` or `cuda.driver.BlockTiles`."""

    def run(self, k: Builder) -> None:
        """Write the loop or the launch that runs them all."""


class Generator(ABC):
    """One way to run layers. Knobs change its speed and never its results, nor the layout of its operands."""

    def __init__(self, name: str) -> None:
        self.name = name
        GENERATORS[name] = self

    @abstractmethod
    def decline(self, layer: Layer, machine: Any) -> str:
        """Why it cannot run this layer, or "" if it can."""

    def decline_values(self, node: Node, machine: Any) -> str:
        """Likewise, for a reason that lies in what is known of the values of the layer's inputs."""
        return ""

    def prepare(self, node: Node, machine: Any) -> Node:
        """The layer's node with its inputs as the generator wants them, rearranged by primitives."""
        return node

    def space(self, layer: Layer, machine: Any) -> Space:
        return {}

    def defaults(self, layer: Layer, machine: Any) -> Knobs:
        return {}

    @abstractmethod
    def tiles(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        """The work, as tiles for the target's driver. Those of one `Tiles` all run before the next starts.

        Raises RelayqError for knobs that do not fit together.
        """


@storable
@dataclass(frozen=True)
class Kernel:
    """With a `loop`, it runs that loop's kernels, and `layer` only describes its inputs and its result.

    In a module for several `generations` of CPU, it does its work only on those that it names. Likewise for
    `architectures` of GPU, which are a first and the first that is too new. In an
    arm of a branch it has `gates`: whether each of its last inputs must be positive for it to run.
    """

    name: str
    layer: Layer
    machine: Any
    care: Care = NO_CARE
    loop: Loop | None = None
    generations: tuple[int, ...] = ()
    gates: tuple[bool, ...] = ()
    architectures: tuple[int, ...] = ()

    @property
    def description(self) -> str:
        """What a tuning log knows it by. The rest has no bearing on which knobs are best."""
        return codec.dumps(replace(self, care=NO_CARE, generations=(), gates=(), architectures=()))

    @property
    def alternatives(self) -> list[Kernel]:
        """Its stages, if each is for other generations of CPU or architectures of GPU."""
        stages = [stage.kernel for stage in self.loop.stages] if self.loop else []
        return [kernel for kernel in stages if kernel.generations or kernel.architectures]

    @property
    def inputs(self) -> tuple[TensorType, ...]:
        """The layer's, the flag of refusals if it has that, and a condition for each gate."""
        return (*self.layer.inputs, *[FLAG] * self._has_flag, *[CONDITION] * len(self.gates))

    @property
    def _has_flag(self) -> bool:
        return self.machine.is_gpu and (self.care.refuses or self.care.poisons)

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Those that its open sizes depend on."""
        return sorted(symbols_in(self), key=str)

    @property
    def macs(self) -> int:
        """Multiply-adds for a conv; for other layers, the values they visit. At the typical sizes."""
        if self.loop:
            return self.loop.macs
        core, outputs = typical(self.layer.core), typical(math.prod(self.layer.shape))
        if core is None:
            return outputs
        if core.op == "packed_matmul" and core.packing:
            return outputs * core.packing.depth
        if core.op == "attention":
            return 2 * outputs * core.arguments[3].view.shape[-1]
        depth = core.arguments[0].view.shape[-1] // core.groups if core.op == "conv" else 1
        return outputs * core.window.taps * depth

    def space(self) -> Space:
        """The values that each knob may take. The defaults are among them."""
        return self.loop.space() if self.loop else GENERATORS[self.name].space(self.layer, self.machine)

    def defaults(self) -> Knobs:
        return self.loop.defaults() if self.loop else GENERATORS[self.name].defaults(self.layer, self.machine)

    def emit(
        self,
        inputs: Sequence[te.Tensor],
        knobs: Knobs | None = None,
        threaded: bool = True,
    ) -> te.Tensor:
        """An open kernel runs once at each of its usual sizes, on tensors that are `roomy` enough for all."""
        calls, result = usual_calls(self), self.roomy(self.layer.result)

        def write(k: Builder, memories: Sequence[Memory]) -> None:
            for call in k.serial(len(calls), "call"):
                values = {x: one_of(call, [each[x] for each in calls], "int64") for x in self.symbols}
                k.emit(self.statement(memories, values, knobs, threaded, k.refused))

        return extern(self.name, inputs, [(result.shape, result.dtype)], self.raises, write)[0]

    def roomy(self, tensor: TensorType) -> TensorType:
        return max((at(tensor, call) for call in usual_calls(self)), key=lambda each: each.size)

    @property
    def raises(self) -> bool:
        """A GPU's kernel cannot."""
        return self.care.refuses and not self.machine.is_gpu

    def statement(
        self,
        memories: Sequence[Memory],
        values: Values,
        knobs: Knobs | None,
        threaded: bool,
        refused: Memory | None,
    ) -> Stmt:
        """Its code, on a memory for each of its `inputs` and one for its result.

        If it `raises`, it notes a bad value in `refused`.
        """
        chosen, space = {**self.defaults(), **(knobs or {})}, self.space()
        for name, value in chosen.items():
            if value not in space.get(name, ()):
                raise RelayqError(f"{self.name} has no setting {name}={value} for this layer.")
        count = len(self.layer.inputs)

        def write(kernel: Kernel) -> Stmt:
            k = Builder(self.machine.register_scope, self.care, threaded)
            k.refused = memories[count] if self._has_flag else refused
            conditions = memories[count + self._has_flag : -1]
            kernel.write(k, chosen, [*memories[:count], *conditions], memories[-1])
            return k.finish()

        return with_size_values(self, values, write)

    def write(self, k: Builder, knobs: Knobs, inputs: Sequence[Memory], output: Memory) -> None:
        """Add its code to what `k` is building."""
        if self.generations:
            running = tir.T.call_pure_extern("int32", GENERATION)
            with k.when(reduce(tir.T.Or, (tir.T.EQ(running, index(n)) for n in self.generations))):
                replace(self, generations=()).write(k, knobs, inputs, output)
        elif self.architectures:
            k.architectures, (first, too_new) = self.architectures, self.architectures
            with k.scope(tir.with_gpu_queries):
                running = k.let(tir.T.call_extern("int32", "relayq_gpu_architecture"), "architecture")
                with k.when(tir.T.And(running >= first, running < too_new)):
                    replace(self, architectures=()).write(k, knobs, inputs, output)
        elif self.gates:
            count = len(self.layer.inputs)
            tests = zip((x.load(0) > constant(0) for x in inputs[count:]), self.gates, strict=True)
            is_taken = reduce(tir.T.And, (test if wanted else tir.T.Not(test) for test, wanted in tests))
            # The host cannot read a GPU's memory without waiting for it.
            on_host, k.gate = (True, is_taken) if self.machine.is_gpu else (is_taken, True)
            with k.when(on_host):
                replace(self, gates=()).write(k, knobs, inputs[:count], output)
        elif self.loop:
            self.loop.write(k, self, knobs, inputs, output)
        else:
            for tiles in GENERATORS[self.name].tiles(k, self.layer, self.machine, knobs, inputs, output):
                tiles.run(k)

    def placeholders(self) -> list[te.Tensor]:
        return [te.placeholder(self.roomy(x).shape, x.dtype, f"input{i}") for i, x in enumerate(self.inputs)]

    def tensors(self, knobs: Knobs | None = None, threaded: bool = True) -> list[te.Tensor]:
        """Placeholders for the inputs, and then the result."""
        inputs = self.placeholders()
        return [*inputs, self.emit(inputs, knobs, threaded)]
