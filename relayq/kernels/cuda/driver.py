"""The GPU's driver: it launches a block of threads for each tile that a generator describes."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm

from relayq.graph.sizes import bounds
from relayq.kernels import tir
from relayq.kernels.builder import Builder, index
from relayq.kernels.cuda import intrinsics
from relayq.kernels.cuda.device import Device
from relayq.kernels.tir import Expr, Stmt, T


def next_ticket(k: Builder, seed: int) -> Expr:
    source = tir.text(intrinsics.definitions({"rq_ticket"}))
    k.enclose(lambda body: T.AttrStmt(index(0), "pragma_import_c", source, body))
    return T.call_extern("int32", f"rq_ticket<{seed}>")


@dataclass(frozen=True)
class BlockTiles:
    """`tile(device)` writes what each thread of a block does. Unrolling is left to nvcc, which is quicker."""

    tile: Callable[[Device], None]
    count: int
    threads: int
    shared_chunks: int = 0

    def run(self, k: Builder) -> None:
        device = Device(k, self.threads, self.shared_chunks)

        def as_kernel(body: Stmt) -> Stmt:
            source = tir.text(intrinsics.definitions(device.called))
            body = T.AttrStmt(index(0), "pragma_import_c", source, tir.with_exact_cuda_floats(body))
            body = T.AttrStmt(index(0), "pragma_unroll_explicit", index(0), body)
            for variable, tag, extent in (
                (device.thread, "threadIdx.x", self.threads),
                (device.block, "blockIdx.x", self.count),
            ):
                axis = T.IterVar(tvm.ir.Range(0, index(extent)), variable, T.IterVar.ThreadIndex, tag)
                body = T.AttrStmt(axis, "thread_extent", index(extent), body)
            return body

        with k.when(bounds(self.count)[0] > 0 or index(self.count) > 0), k.scope(as_kernel), k.when(k.gate):
            with k.when(device.is_compiled_for(k.architectures)):
                device.allocate_shared()
                self.tile(device)
                for write in device.at_end:
                    write()
