"""The inside of a GPU kernel: its threads, its shared memory and its arithmetic."""

from collections.abc import Callable, Sequence

from relayq.graph.sizes import Size, always_at_most, ceil_div, is_open
from relayq.kernels.arithmetic import Arithmetic, Combine
from relayq.kernels.builder import Builder, Memory, convert, divided, element_of, index, unravel
from relayq.kernels.cuda.machine import STATIC_SHARED_BYTES, WARP
from relayq.kernels.tir import Expr, T

CHUNK_BYTES = 16

Words = list[Expr]
"""The int32 words of a run of values. A chunk is four."""


class GpuArithmetic(Arithmetic):
    """On scalars. nvcc fuses no multiply that is spelled this way, so results equal the CPU's."""

    def __init__(self, device: "Device") -> None:
        super().__init__(device.k)
        self.device = device

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return T.call_pure_extern("float32", "__fmaf_rn", a, b, c)

    def apply(self, op: str, args: Sequence[Expr], dtype: str, coarse: bool) -> Expr:
        if op == "mul":
            return T.call_pure_extern("float32", "__fmul_rn", *args)
        if op == "cast" and (element_of(args[0]), dtype) == ("uint8", "float32"):
            return self.device.value("float32", "rq_widen", args[0])
        return super().apply(op, args, dtype, coarse)


class Device:
    """Grids and blocks have one dimension: `block` and `thread` are the running thread's place in them."""

    def __init__(self, k: Builder, threads: int, shared_chunks: int) -> None:
        self.k, self.threads, self.shared_chunks = k, threads, shared_chunks
        self.arithmetic = GpuArithmetic(self)
        self.block, self.thread = T.Var("block", "int32"), T.Var("thread", "int32")
        self.called: set[str] = set()
        self.at_end: list[Callable[[], None]] = []
        """Each writes code that every thread runs last."""
        self._large_shared: Memory | None = None

    def is_compiled_for(self, architectures: Sequence[int]) -> Expr:
        span = ", ".join(map(str, architectures))
        return self.value("bool", f"rq_is_for<{span}>", pure=False) if span else True

    def allocate_shared(self) -> None:
        if self.shared_chunks * CHUNK_BYTES > STATIC_SHARED_BYTES:
            self._large_shared = self.k.allocate(4 * self.shared_chunks, "int32", "tiles", "shared.dyn")

    def value(self, dtype: str, function: str, *args: Expr, pure: bool = True) -> Expr:
        """A call to one of `intrinsics` or of CUDA's own functions. It is not pure if it touches memory."""
        self.called.add(function.partition("<")[0])
        return (T.call_pure_extern if pure else T.call_extern)(dtype, function, *map(index, args))

    def do(self, function: str, *args: Expr) -> None:
        self.k.call(self.value("int32", function, *args, pure=False))

    def divide(self, value: Expr, divisor: int, reach: int) -> tuple[Expr, Expr]:
        """Quotient and remainder, for main loops. Below a small `reach`, a multiply and a shift are exact."""
        if is_open((divisor, reach)):
            return divided(value, divisor)
        if isinstance(value, int) or divisor.bit_count() == 1 or max(reach, divisor) > 1 << 14:
            return value // divisor, value % divisor
        shift = (reach * divisor - 1).bit_length()
        quotient = self.value("int32", "rq_same", value * ceil_div(1 << shift, divisor) >> index(shift))
        return quotient, value - quotient * divisor

    def unravel(self, flat: Expr, shape: Sequence[int], reach: int) -> list[Expr]:
        return unravel(flat, shape, lambda value, extent: self.divide(value, extent, reach))

    def kept(self, value: Expr) -> Expr:
        """An int that stays in a register. Every thread must come here.

        ptxas would work it out again at each step of a loop, but cannot once it has been through a shuffle.
        """
        return value if isinstance(value, int | Size) else self.k.let(self._shuffled(value, 0), "kept")

    def _shuffled(self, value: Expr, distance: int) -> Expr:
        return self.value(element_of(value), "__shfl_xor_sync", -1, value, distance, pure=False)

    def barrier(self) -> None:
        self.do("__syncthreads")

    def receive(self, function: str, *args: Expr, words: int = 4) -> Words:
        """The result of a call that returns words."""
        result = self.k.allocate(words, "int32", "words")
        self.do(function, result.buffer.access_ptr("w"), *args)
        return [result.load(i) for i in range(words)]

    def choose(
        self, condition: Expr, first: Callable[[], list[Expr]], second: Callable[[], list[Expr]], count: int
    ) -> list[Expr]:
        """The `count` words of one of two branches. Only that branch runs."""
        if isinstance(condition, bool):
            return first() if condition else second()
        result = self.k.allocate(count, "int32", "chosen")
        for scope, branch in ((self.k.when(condition), first), (self.k.otherwise(), second)):
            with scope:
                for i, word in enumerate(branch()):
                    self.k.store(result, i, index(word))
        return [result.load(i) for i in range(count)]

    def pack(self, values: Sequence[Expr]) -> Words:
        """The bits of 8-bit or 32-bit values. Zeros fill up the last word."""
        if element_of(values[0]) == "float32":
            return [self.value("int32", "__float_as_int", value) for value in values]
        if element_of(values[0]) == "int32":
            return list(values)
        padded = [*values, *[0] * (-len(values) % 4)]
        return [self.value("int32", "rq_pack", *padded[i : i + 4]) for i in range(0, len(padded), 4)]

    def unpack(self, words: Words, dtype: str) -> list[Expr]:
        if dtype == "uint8":
            return [self.value(dtype, "rq_byte", word, number) for word in words for number in range(4)]
        if dtype == "int8":
            return [convert(word >> index(shift), dtype) for word in words for shift in (0, 8, 16, 24)]
        return [word if dtype == "int32" else self.value(dtype, "__int_as_float", word) for word in words]

    def shared(self, slot: Expr) -> Expr:
        """The address of a chunk of shared memory."""
        if self._large_shared:
            return self.value("handle", "rq_large_shared", self._large_shared.buffer.data, slot, pure=False)
        return self.value("handle", f"rq_shared<{self.shared_chunks}>", slot, pure=False)

    def load(self, address: Expr, words: int) -> Words:
        return self.receive(f"rq_load<{4 * words}>", address, words=words)

    def fetch(self, address: Expr, words: int) -> Words:
        """A load from global memory that starts here, however much later its words are used."""
        return self.receive(f"rq_fetch<{4 * words}>", address, words=words)

    def read(self, slot: Expr) -> Words:
        return self.load(self.shared(slot), 4)

    def write(self, slot: Expr, chunk: Words) -> None:
        self.do("rq_store", self.shared(slot), *chunk)

    def _exchanged(self, values: list[Expr], distance: int) -> list[Expr]:
        """Those of a thread in another warp."""
        mine, other = (
            self.value("handle", "rq_word", self.shared(0), thread * len(values), pure=False)
            for thread in (self.thread, self.thread ^ index(distance))
        )
        self.barrier()
        self.do("rq_store", mine, *self.pack(values))
        self.barrier()
        return self.unpack(self.load(other, len(values)), element_of(values[0]))

    def all_reduce(self, values: list[Expr], combine: Combine, count: int, stride: int = 1) -> list[Expr]:
        """Combine 1, 2 or 4 32-bit values over `count` threads that lie `stride` apart. All get the result.

        Every thread of the block must come here. Reaching beyond a warp takes a shared chunk a thread.
        """
        k = self.k
        for distance in (stride << level for level in range(count.bit_length() - 1)):
            values = [k.let(x) for x in values]
            if distance < WARP:
                others = [self._shuffled(x, distance) for x in values]
            else:
                others = self._exchanged(values, distance)
            values = [combine(x, k.let(other)) for x, other in zip(values, others, strict=True)]
        return [k.let(x) for x in values]


def all_of(conditions: Sequence[Expr]) -> Expr:
    """Python's True or False if that is known, and otherwise a TIR condition."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return T.all(*unknown) if unknown else True


def either(condition: Expr, first: Expr, second: Expr) -> Expr:
    """Only the chosen side is evaluated."""
    if isinstance(condition, bool):
        return first if condition else second
    return T.if_then_else(condition, first, second)


def below(value: Expr, limit: int, reach: int) -> Expr:
    """`value < limit`, for a value that is known to be below `reach`."""
    return True if always_at_most(reach, limit) else index(value) < limit


def clamped(value: Expr, limit: int, reach: int) -> Expr:
    """A value below `reach`, held below `limit`, so that threads past the end read valid memory."""
    return value if always_at_most(reach, limit) else T.min(index(value), index(limit - 1))
