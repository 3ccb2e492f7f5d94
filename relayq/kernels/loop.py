"""Kernels made of other kernels: a loop whose every turn runs some stages, each on its own part of memory.

The steps of a recurrent layer are such a loop, and so are the bands of two layers chained through cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from relayq.graph.codec import storable
from relayq.graph.node import TensorType
from relayq.graph.sizes import typical
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory, Shifted, constant, index, minimum, unravel
from relayq.kernels.kernel import Kernel, Knobs, Space, import_backend
from relayq.kernels.tir import Expr


@storable
@dataclass(frozen=True)
class Slot:
    """Where a stage's tensor starts in a memory: one of the loop's inputs, then its result, then its scratch.

    It moves by `stride` at each turn, and by `sample_stride` with each sample.
    """

    memory: int
    offset: int = 0
    stride: int = 0
    sample_stride: int = 0


@storable
@dataclass(frozen=True)
class Stage:
    """A kernel, with a slot for each of its inputs and then one for its result."""

    kernel: Kernel
    slots: tuple[Slot, ...]


@storable
@dataclass(frozen=True)
class Loop:
    """`start` runs once, and then `stages` at each of the `turns`.

    With `samples`, each of them takes those turns, and no turn depends on another. They are then tiles for
    the target's driver, and each thread has its own `scratch`. With a `band`, a turn moves each slot by
    so many strides, but by no more than `last` in all: the last band steps back to overlap the one before.

    One that `has_condition` takes turns for as long as the float in its first input is positive.
    """

    turns: int
    stages: tuple[Stage, ...]
    start: tuple[Stage, ...] = ()
    scratch: tuple[TensorType, ...] = ()
    samples: int = 0
    band: int = 0
    last: int = 0
    has_condition: bool = False

    @property
    def macs(self) -> int:
        products = (
            stage.kernel.macs for stage in self.stages if stage.kernel.layer.core or stage.kernel.loop
        )
        return typical(self.turns) * max(typical(self.samples), 1) * sum(products)

    def space(self) -> Space:
        return self.by_stage(Kernel.space)

    def defaults(self) -> Knobs:
        return self.by_stage(Kernel.defaults)

    def by_stage(self, settings: Callable[[Kernel], Any]) -> dict[str, Any]:
        """The knobs of a lone stage, or else of those that have a core, each named after its stage."""
        kernels = [stage.kernel for stage in self.stages]
        return {
            self._prefix(i) + name: value
            for i, kernel in enumerate(kernels)
            if kernel.layer.core or len(kernels) == 1
            for name, value in settings(kernel).items()
        }

    def _prefix(self, stage: int) -> str:
        return f"stage{stage}_" if len(self.stages) > 1 else ""

    def write(
        self, k: Builder, whole: Kernel, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> None:
        """`whole` is the kernel that has this loop."""

        def run(
            stage: Stage, prefix: str, scratch: Sequence[Memory], turn: Expr = 0, sample: Expr = 0
        ) -> None:
            memories = [*inputs, output, *scratch]
            *operands, result = (
                Shifted.of(
                    memories[slot.memory], slot.offset + turn * slot.stride + sample * slot.sample_stride
                )
                for slot in stage.slots
            )
            chosen = {
                name: knobs.get(prefix + name, value) for name, value in stage.kernel.defaults().items()
            }
            with k.scope():
                stage.kernel.write(k, chosen, operands, result)

        def take_turn(scratch: Sequence[Memory], turn: Expr, sample: Expr = 0) -> None:
            for i, stage in enumerate(self.stages):
                run(stage, self._prefix(i), scratch, turn, sample)

        def tile(number: Expr) -> None:
            sample, turn = (k.let(i, "turn") for i in unravel(number, (self.samples, self.turns)))
            turn = k.let(minimum(turn * self.band, self.last), "first") if self.band else turn
            take_turn([k.scratch(x.size, x.dtype, "between") for x in self.scratch], turn, sample)

        if self.samples:
            import_backend(whole.name).turns_as_tiles(k, tile, whole, inputs, output).run(k)
            return
        scratch = [k.borrow(x.size, x.dtype, "scratch", whole.machine.is_gpu) for x in self.scratch]
        for stage in self.start:
            run(stage, "start_", scratch)
        turns = (
            _while_positive(k, inputs[0], whole.machine.is_gpu)
            if self.has_condition
            else k.serial(self.turns, "turn")
        )
        for turn in turns:
            take_turn(scratch, turn)


def _while_positive(k: Builder, condition: Memory, on_gpu: bool) -> Iterator[Expr]:
    """On a GPU the host waits for the condition at each turn."""
    # In a function for a GPU, TVM would put an allocation on the GPU.
    turn, value = k.borrow(1, "int32", "turn"), k.borrow(1, "float32", "going_on")

    def look() -> None:
        if on_gpu:
            k.emit(tir.fetch_float(value.buffer.data, condition.buffer.data))
        else:
            k.store(value, 0, condition.load(0))

    with k.scope(tir.with_gpu_queries) if on_gpu else k.scope():
        k.store(turn, 0, index(0))
        look()
        with k.repeat_while(value.load(0) > constant(0)):
            yield k.let(tir.hidden(turn.load(0)), "turn")
            k.store(turn, 0, turn.load(0) + 1)
            look()
