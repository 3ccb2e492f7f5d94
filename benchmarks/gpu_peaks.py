"""The most multiply-adds a second that this GPU does by dp4a and by mma, on operands in registers."""

import tvm
from tvm import te

from relayq import hosts
from relayq.hosts.target import parse
from relayq.kernels import tir
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.cuda.device import Device
from relayq.kernels.cuda.driver import BlockTiles
from relayq.kernels.cuda.machine import machine_for

THREADS = 256
SUMS = 32  # Independent, so that no instruction waits for the one before.
MACS_PER_SUM = {"dp4a": 4, "mma": 32}


def kernel(instruction: str, blocks: int, turns: int) -> te.Tensor:
    k, output = Builder(), Memory(tir.buffer([blocks * THREADS * SUMS], "int32", "output"), "int32")

    def tile(device: Device) -> None:
        sums, operand = k.allocate(SUMS, "int32", "sums"), device.thread * 0x030507
        for i in range(SUMS):
            k.store(sums, i, device.thread + i)
        for _ in k.serial(turns):
            for first in range(0, SUMS, 4):
                before = [sums.load(first + i) for i in range(4)]
                if instruction == "mma":
                    after = device.receive("rq_mma_uint8", *[operand] * 6, *before)
                else:
                    after = [device.value("int32", "rq_dp4a_uint8", operand, operand, x) for x in before]
                for i, value in enumerate(after):
                    k.store(sums, first + i, value)
        for i in range(SUMS):
            k.store(output, (i * blocks + device.block) * THREADS + device.thread, sums.load(i))

    BlockTiles(tile, blocks, THREADS).run(k)
    body = k.finish()
    return te.extern([output.buffer.shape], [], lambda *_: body, dtype="int32", out_buffers=[output.buffer])


def peaks(turns: int) -> dict[str, object]:
    hosts.current()
    device, target = tvm.cuda(), parse("cuda")
    blocks = 16 * device.multi_processor_count
    output = tir.empty([blocks * THREADS * SUMS], "int32", device)
    found: dict[str, object] = {"device": str(device.device_name), "arch": machine_for(target).arch}
    for instruction in ("dp4a", "mma") if machine_for(target).has_mma else ("dp4a",):
        module = tir.build_module({"peak": [kernel(instruction, blocks, turns)]}, target)
        seconds = min(module.time_evaluator("peak", device, number=3, repeat=5)(output).results)
        found[f"{instruction}_tmacs"] = (
            blocks * THREADS * SUMS * turns * MACS_PER_SUM[instruction] / seconds / 1e12
        )
    return found
