"""Maps with reductions along the last axis, such as softmax and layer norm. Some threads share each row."""

import math
from collections.abc import Iterator, Sequence

from relayq.graph import build as b
from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.builder import Builder, Memory, constant, unravel
from relayq.kernels.cuda.device import Device, all_of, below, clamped
from relayq.kernels.cuda.direct import lanes_for
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import WARP, Gpu
from relayq.kernels.cuda.tensor import LayerTensors
from relayq.kernels.kernel import Generator, Knobs, Tiles
from relayq.kernels.tir import Expr


class Rows(Generator):
    """Each reduction is a pass over the row, from cache. No knob may change the order of its sums."""

    def decline(self, layer: Layer, machine: Gpu) -> str:
        return "" if layer.reduces_rows else "reduces no rows"

    def tiles(
        self, k: Builder, layer: Layer, machine: Gpu, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> Iterator[Tiles]:
        lanes, rows = lanes_for(layer), math.prod(layer.shape[:-1])
        runs = layer.shape[-1] // lanes
        # A warp a row needs no barrier. Take more only where the rows are too few to fill the GPU.
        usual_rows, usual_runs = typical((rows, runs))
        wanted = min(
            max(WARP, 512 * machine.multiprocessors // usual_rows),
            max(WARP, usual_runs // 2),
            usual_runs,
            512,
        )
        width = 1 << wanted.bit_length() - 1
        threads = max(width, 128)
        per_block, turns = threads // width, ceil_div(runs, width)
        blocks = ceil_div(rows, per_block)

        def tile(device: Device) -> None:
            tensors = LayerTensors(device, layer, inputs, output)
            row, part = unravel(device.thread, (per_block, width))
            row += device.block * per_block
            start = unravel(clamped(row, rows, blocks * per_block), layer.shape[:-1])

            def my_runs() -> Iterator[list[Expr]]:
                for turn in k.serial(turns, "turn"):
                    with k.when(below(turn * width + part, runs, turns * width)):
                        yield [*start, (turn * width + part) * lanes]

            known: dict[int, Expr] = {}
            for number in tensors.epilogue.reductions:
                step = layer.program[number]
                kind, combine = step.op.removeprefix("row_"), tensors.epilogue.combiner(number)
                total = k.allocate(1, "float32", "total")
                k.store(total, 0, constant(b.neutral(kind, "float32")))
                for at in my_runs():
                    for value in tensors.evaluate(step.args[0], at, [known] * lanes, {}):
                        k.store(total, 0, combine(total.load(0), value))
                (known[number],) = device.all_reduce([total.load(0)], combine, width)

            exists, last = below(row, rows, blocks * per_block), tensors.epilogue.last
            if layer.output.shape[-1] == 1:
                with k.when(all_of([exists, part < 1])):
                    tensors.output.store([*start, 0], tensors.evaluate(last, [*start, 0], [known], {}))
            else:
                with k.when(exists):
                    for at in my_runs():
                        tensors.store(at, tensors.evaluate(last, at, [known] * lanes, {}))

        yield BlockTiles(tile, blocks, threads, shared_chunks=threads)
