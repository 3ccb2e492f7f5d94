"""What each instruction set contributes: its vector width, its dot-product step, and shortcuts for rounding.

Every dot product is exact. `vpmaddubsw`, the usual 8-bit multiply without VNNI, can saturate, so it is used
only where one side has 7 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm

from relayq.graph.codec import storable
from relayq.kernels import tir
from relayq.kernels.arithmetic import Arithmetic
from relayq.kernels.builder import Memory, constant, convert, index, lanes_of, reinterpret, shuffle
from relayq.kernels.tir import Expr, T

_ANEW = """
define i32 @relayq_anew(i32 %turn) {
  %zero = call i32 asm "", "=r,0,r"(i32 0, i32 %turn) nounwind readnone
  ret i32 %zero
}
"""


def wrapping(op: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
    """int32 arithmetic modulo 2^32. TVM tells LLVM that plain int32 never overflows; this compiles alike."""
    return convert(op(convert(x, "int64"), convert(y, "int64")), "int32")


class Isa(Arithmetic):
    """The portable instruction set: plain vector arithmetic, which LLVM lowers for any CPU."""

    name: ClassVar = "portable"
    features: ClassVar[tuple[str, ...]] = ()
    lanes: ClassVar = 4
    registers: ClassVar = 16
    data_type: ClassVar = "uint8"  # the kind of byte that `dot` multiplies the int8 weights by
    parts: ClassVar = 4  # how many vectors `unpack` makes of one
    fused: ClassVar = False  # whether it has a fused multiply-add
    smallest_masked: ClassVar = 16  # the bytes of the smallest element that it loads and stores under a mask

    def unpack(self, words: Expr, dtype: str) -> list[Expr]:
        """Lanes of four bytes each, in the form that `dot` takes."""
        return self._widen(reinterpret(words, "uint32" if dtype == "uint8" else "int32"), 4)

    def _widen(self, lanes: Expr, size: int) -> list[Expr]:
        """Each byte of lanes that are `size` bytes wide, extended to the whole lane."""
        lanes, dtype, count = self.k.let(lanes), tir.dtype_of(lanes).partition("x")[0], lanes_of(lanes)
        raised = [lanes << constant(8 * (size - 1 - byte), dtype, count) for byte in range(size)]
        return [
            self.k.let(reinterpret(x >> constant(8 * size - 8, dtype, count), f"int{8 * size}"))
            for x in raised
        ]

    def dot(self, sums: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        """Add the four products in each lane to it."""
        for x, w in zip(data, weights, strict=True):
            sums = sums + self.products(x, w)
        return sums

    def products(self, x: Expr, w: Expr) -> Expr:
        return x * w

    def dot_small(self, sums: Expr, small: Expr, signed: Expr) -> Expr:
        """`dot` on lanes that are not unpacked, where each of the `small` bytes is from 0 to 127."""
        return self.dot(sums, self.unpack(small, self.data_type), self.unpack(signed, "int8"))

    def dot_halves(self, sums: Expr, x: Expr, w: Expr) -> Expr:
        """Add the two 16-bit products in each lane to it, modulo 2^32."""
        x, w, half = reinterpret(x, "int32"), reinterpret(w, "int32"), constant(16, "int32", self.lanes)
        return sums + (x >> half) * (w >> half) + (x << half >> half) * (w << half >> half)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        if not self.fused:
            return super().fma(a, b, c)
        return tir.llvm_intrinsic(tir.dtype_of(c), "llvm.fma", a, b, c, overloads=3)

    def unfused(self, product: Expr) -> Expr:
        return tir.llvm_intrinsic(tir.dtype_of(product), "llvm.arithmetic.fence", product, overloads=1)

    def accumulate(self, sums: Expr, x: Expr, w: Expr) -> Expr:
        """The step of a float conv, which need not round alike everywhere."""
        return self.fma(x, w, sums) if self.fused else x * w + sums

    def pack(self, values: Sequence[Expr], dtype: str) -> Expr:
        """`narrow` up to four vectors into the first bytes of one."""
        return shuffle([self.narrow(x, dtype) for x in values], range(self.lanes * len(values)))

    def prefetch(self, memory: Memory, address: Expr) -> None:
        """Into the second-level cache. The address may lie outside the buffer."""
        self.k.call(tir.prefetch(memory.address(address), locality=2))

    def anew(self, turn: Expr) -> Expr:
        """Zero, but LLVM cannot tell, and works it out again for each `turn` of a loop.

        Added to an address, it keeps a load in the loop. LLVM would move it out, only to spill it.
        """
        self.k.enclose(lambda body: tir.with_llvm(body, _ANEW))
        return self.k.let(T.call_extern("int32", "relayq_anew", index(turn)), "zero")

    def align_stack(self) -> None:
        """LLVM aligns the vectors that it spills only in a function with a frame pointer, so ask for that.

        Spills across cache lines can make a kernel take half as long again, depending on the process.
        """
        frame = tir.llvm_intrinsic("handle", "llvm.frameaddress", index(0), overloads=1)
        self.k.call(tir.prefetch(frame, locality=2))


class Neon(Isa):
    name, features, registers, fused = "neon", ("neon",), 32, True


class NeonDot(Neon):
    name, features, data_type, parts = "neon_dot", ("dotprod",), "int8", 1

    def unpack(self, words: Expr, dtype: str) -> list[Expr]:
        return [self.k.let(reinterpret(words, "int8"))]

    def dot(self, sums: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.sdot", sums, weights[0], data[0], overloads=3)


class Sse2(Isa):
    """Bytes are widened to 16 bits, whose products `pmaddwd` sums in pairs."""

    name, parts = "sse2", 2
    features: ClassVar[tuple[str, ...]] = ("sse2",)
    multiply: ClassVar = "sse2.pmadd.wd"
    packs: ClassVar = "sse2.{}.128"

    def _call(self, dtype: str, name: str, *args: Expr) -> Expr:
        count = self.lanes * 32 // tvm.DataType(dtype).bits
        return tir.llvm_intrinsic(f"{dtype}x{count}", f"llvm.x86.{name}", *args)

    def unpack(self, words: Expr, dtype: str) -> list[Expr]:
        return self._widen(reinterpret(words, dtype.replace("8", "16")), 2)

    def products(self, x: Expr, w: Expr) -> Expr:
        return self._call("int32", self.multiply, x, w)

    def dot_halves(self, sums: Expr, x: Expr, w: Expr) -> Expr:
        """Add the two 16-bit products in each lane to it, modulo 2^32."""
        return wrapping(T.Add, sums, self.products(x, w))

    def round(self, x: Expr) -> Expr:
        return self._call("int32", "sse2.cvtps2dq", x)

    def pack(self, values: Sequence[Expr], dtype: str) -> Expr:
        """The packs saturate, but work within 128-bit blocks, so a shuffle restores the order."""
        limit = constant(255.0, lanes=self.lanes)  # too large a float converts to the least integer
        words = [self.k.let(self.round(T.min(x, limit) if self.k.care.clamps else x)) for x in values]
        pairs = [(words[i], words[min(i + 1, len(words) - 1)]) for i in range(0, len(words), 2)]
        halves = [self.k.let(self._call("int16", self.packs.format("packssdw"), *pair)) for pair in pairs]
        name = self.packs.format("packuswb" if dtype == "uint8" else "packsswb")
        packed, blocks = reinterpret(self._call(dtype, name, halves[0], halves[-1]), "int32"), self.lanes // 4
        return reinterpret(
            shuffle([packed], [i % blocks * 4 + i // blocks for i in range(self.lanes)]), dtype
        )


class Avx2(Sse2):
    name, lanes, fused, smallest_masked = "avx2", 8, True, 4
    features: ClassVar[tuple[str, ...]] = ("avx2", "fma")
    multiply, packs = "avx2.pmadd.wd", "avx2.{}"
    multiply_bytes: ClassVar = "avx2.pmadd.ub.sw"

    def dot_small(self, sums: Expr, small: Expr, signed: Expr) -> Expr:
        pairs = self._call(
            "int16", self.multiply_bytes, reinterpret(small, "uint8"), reinterpret(signed, "int8")
        )
        return sums + self.products(pairs, constant(1, "int16", 2 * self.lanes))

    def round(self, x: Expr) -> Expr:
        return self._call("int32", "avx.cvt.ps2dq.256", x)


class Avx512(Avx2):
    name, lanes, registers, smallest_masked = "avx512", 16, 32, 1
    features: ClassVar[tuple[str, ...]] = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
    multiply, packs = "avx512.pmaddw.d.512", "avx512.{}.512"
    multiply_bytes = "avx512.pmaddubs.w.512"

    def _masked(self, dtype: str, name: str, *args: Expr) -> Expr:
        """On all lanes, in the current rounding mode."""
        every_lane = constant(0, dtype, 16), T.const(-1, "int16"), index(4)
        return self._call(dtype, f"avx512.mask.{name}.512", *args, *every_lane)

    def round(self, x: Expr) -> Expr:
        return self._masked("int32", "cvtps2dq", x)

    def split(self, x: Expr) -> tuple[Expr, Expr]:
        round_down_quietly = index(9)
        return self._masked("float32", "reduce.ps", x, round_down_quietly), x

    def scale(self, x: Expr, exponent: Expr) -> Expr:
        return self._masked("float32", "scalef.ps", x, exponent)


class _Vnni(Sse2):
    parts = 1
    dot_small = Isa.dot_small

    def unpack(self, words: Expr, dtype: str) -> list[Expr]:
        return [self.k.let(reinterpret(words, dtype))]

    def _vnni(self, name: str, sums: Expr, *operands: Expr) -> Expr:
        if tir.LLVM_VERSION < 22:  # which took all operands as words
            operands = tuple(reinterpret(x, "int32") for x in operands)
        return self._call("int32", f"avx512.{name}.{32 * self.lanes}", sums, *operands)

    def dot(self, sums: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        return self._vnni("vpdpbusd", sums, data[0], weights[0])

    def dot_halves(self, sums: Expr, x: Expr, w: Expr) -> Expr:
        return self._vnni("vpdpwssd", sums, x, w)


class AvxVnni(_Vnni, Avx2):
    name, features = "avx_vnni", (*Avx2.features, "avxvnni")


class Avx512Vnni(_Vnni, Avx512):
    name, features = "avx512_vnni", (*Avx512.features, "avx512vnni")


# Best first.
ISAS = {isa.name: isa for isa in (Avx512Vnni, AvxVnni, Avx512, Avx2, Sse2, NeonDot, Neon, Isa)}


@storable
@dataclass(frozen=True)
class Cpu:
    name: str
    # TVM 0.19 puts on the stack only memory of this scope, and less than 1 KiB of it at a time.
    register_scope = "global"
    is_gpu = False

    @property
    def isa(self) -> type[Isa]:
        return ISAS[self.name]


def machine_for(target: Any) -> Cpu:
    triple = str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    family = (
        Sse2 if triple.startswith("x86_64") else Neon if triple.startswith(("aarch64", "arm64")) else None
    )
    for name, isa in ISAS.items():
        # Every 64-bit CPU of a family has the features of its first class.
        if isa is family or (
            family
            and issubclass(isa, family)
            and tvm.target.codegen.target_has_features(list(isa.features), target)
        ):
            return Cpu(name)
    return Cpu(Isa.name)
