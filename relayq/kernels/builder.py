"""A small builder for TIR, so that a generator reads like the loops it makes.

for row in k.parallel(rows):           # the body runs once in Python, and is that of a TIR loop
    with k.when(row > 0):
        k.store(out, row * 16, source.load(row * 16, lanes=16) * 2.0)
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import tvm

from relayq.graph.sizes import LARGEST, Size, ceil_div, is_open, least
from relayq.kernels import tir
from relayq.kernels.care import NO_CARE, Care
from relayq.kernels.size_values import variable_for
from relayq.kernels.tir import Expr, Stmt, T


def index(value: Expr) -> Expr:
    if isinstance(value, Size):
        return variable_for(value)
    return T.IntImm("int32", value) if isinstance(value, int) else value


def is_fixed(value: Expr) -> bool:
    """Whether it is a number that is known now."""
    return isinstance(value, int)


def first_lanes(count: Expr, lanes: int) -> Expr:
    """A mask. TVM 0.19 would bind one that it sees twice, which it cannot compile: see `tir.can_bind`."""
    return T.Ramp(index(0), index(1), lanes) < T.Broadcast(tir.hidden(index(count)), lanes)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def element_of(value: Expr) -> str:
    return tir.dtype_of(value).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(tir.dtype_of(value).partition("x")[2] or 1)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else T.Broadcast(value, lanes)


def constant(value: float, dtype: str = "float32", lanes: int = 1) -> Expr:
    return splat(T.const(value, dtype), lanes)


def convert(value: Expr, dtype: str) -> Expr:
    return value if element_of(value) == dtype else T.Cast(vector_type(dtype, lanes_of(value)), value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits, as however many elements of `dtype` they make."""
    if element_of(value) == dtype:
        return value
    lanes = lanes_of(value) * tvm.DataType(element_of(value)).bits // tvm.DataType(dtype).bits
    return T.reinterpret(vector_type(dtype, lanes), value)


def shuffle(vectors: Sequence[Expr], order: Sequence[int]) -> Expr:
    """Pick lanes from the vectors laid end to end."""
    if len(vectors) == 1 and list(order) == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    if len(vectors) == 1 and lanes_of(vectors[0]) == 1:
        return splat(vectors[0], len(order))
    copies = ceil_div(len(order), sum(map(lanes_of, vectors)))  # TIR wants no fewer lanes in than out
    return T.Shuffle(list(vectors) * copies, [_LANES[lane] for lane in order])


def resize(value: Expr, lanes: int) -> Expr:
    """Drop the last lanes, or add more by repeating the vector."""
    count = lanes_of(value)
    return shuffle([value], [lane % count for lane in range(lanes)])


_LANES = [index(lane) for lane in range(256)]


def minimum(a: Expr, b: Expr) -> Expr:
    are_sizes = isinstance(a, int | Size) and isinstance(b, int | Size)
    return least(a, b) if are_sizes else T.min(index(a), index(b))


def maximum(a: Expr, b: Expr) -> Expr:
    return (
        -minimum(-a, -b)
        if isinstance(a, int | Size) and isinstance(b, int | Size)
        else T.max(index(a), index(b))
    )


def one_of(number: Expr, choices: Sequence[Expr], dtype: str) -> Expr:
    """`choices[number]`."""
    *others, chosen = (T.const(x, dtype) if is_fixed(x) else x for x in choices)
    for i, other in enumerate(others):
        chosen = (
            chosen if choices[i] is choices[-1] else T.Select(T.EQ(index(number), index(i)), other, chosen)
        )
    return chosen


def divided(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Quotient and remainder of a value that is not negative. TVM cannot tell that an open divisor is not."""
    if is_open(divisor):
        return T.truncdiv(index(value), index(divisor)), T.truncmod(index(value), index(divisor))
    return value // divisor, value % divisor


def unravel(
    flat: Expr,
    shape: Sequence[int],
    divide: Callable[[Expr, int], tuple[Expr, Expr]] = divided,
) -> list[Expr]:
    """The row-major coordinates of an index that is known to lie within `shape`."""
    coordinates: list[Expr] = []
    for axis in reversed(range(len(shape))):
        extent, outermost = shape[axis], max(shape[:axis], default=1) == 1
        if extent == 1 or outermost:
            coordinate = 0 if extent == 1 else flat
        else:
            flat, coordinate = divide(flat, extent)
        coordinates.append(coordinate)
    return coordinates[::-1]


@dataclass(frozen=True)
class Memory:
    """A buffer, addressed as a flat array whatever its shape."""

    buffer: Any
    dtype: str
    rank: int = 1

    def _at(self, address: Expr, lanes: int, stride: int) -> list[Expr]:
        # Flattening adds the indices up, so the last may be the whole address. A flat alias would not
        # survive the TE lowering of TVM 0.19.
        last = T.Ramp(index(address), index(stride), lanes) if lanes > 1 else index(address)
        return [*[_LANES[0]] * (self.rank - 1), last] if self.rank else []

    def load(self, address: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        if stride == 0:
            return splat(self.load(address), lanes)
        return T.BufferLoad(self.buffer, self._at(address, lanes, stride))

    def stored(self, address: Expr, value: Expr, stride: int = 1) -> Stmt:
        lanes = 1 if "x" in self.dtype else lanes_of(value)
        return T.BufferStore(self.buffer, value, self._at(address, lanes, stride))

    def address(self, address: Expr) -> Expr:
        return T.address_of(self.load(address))


@dataclass(frozen=True)
class Shifted(Memory):
    """The part of a memory from `start` on."""

    start: Expr = 0

    @staticmethod
    def of(whole: Memory, start: Expr) -> "Shifted":
        before = whole.start if isinstance(whole, Shifted) else 0
        return Shifted(whole.buffer, whole.dtype, whole.rank, before + start)

    def _at(self, address: Expr, lanes: int, stride: int) -> list[Expr]:
        return super()._at(self.start + address, lanes, stride)


class _Vectors(Memory):
    """An array of vectors in a buffer of their elements."""

    def _at(self, address: Expr, lanes: int, stride: int) -> list[Expr]:
        width = int(self.dtype.partition("x")[2])
        return super()._at(address * width, width, 1)


class Builder:
    """Collects statements. Loops are iterators that yield once; a loop of one step is no loop at all."""

    def __init__(self, register_scope: str = "local", care: Care = NO_CARE, threaded: bool = True) -> None:
        self._register_scope, self.care, self.threaded = register_scope, care, threaded
        self.refused: Memory | None = None
        """One int32 that is set once the kernel has met a value that it cannot take."""
        self.gate: Expr = True
        """On a GPU: what each thread must find true, or else do nothing."""
        self.architectures: tuple[int, ...] = ()
        """On a GPU: those of the kernel that is being written, if it is not for all."""
        self._task_depth = 0
        self._real_lanes: Expr | None = None
        # Each open scope holds statements, and bindings that wrap all that follows them in it.
        self._scopes: list[list[Stmt | Callable[[Stmt], Stmt]]] = [[]]
        self._held: dict[int, Expr] = {}

    def emit(self, statement: Stmt) -> None:
        self._scopes[-1].append(statement)

    def call(self, expression: Expr) -> None:
        self.emit(T.Evaluate(expression))

    def store(self, memory: Memory, address: Expr, value: Expr, stride: int = 1) -> None:
        self.emit(memory.stored(address, value, stride))

    def refuse(self, condition: Expr) -> None:
        """Note a bad value if any lane of the condition holds. The kernel goes on, within bounds."""
        assert self.refused
        if (lanes := lanes_of(condition)) > 1:
            if self._real_lanes is not None:
                condition = T.And(condition, first_lanes(self._real_lanes, lanes))
            flags = T.Select(condition, constant(-1, "int32", lanes), constant(0, "int32", lanes))
            condition = tir.llvm_intrinsic("int32", "llvm.vector.reduce.or", flags, overloads=1) != 0
        with self.when(condition):
            self.store(self.refused, 0, index(1))

    @contextmanager
    def on_first_lanes(self, count: Expr) -> Iterator[None]:
        """If `count` is known only at run time, the other lanes hold anything, and are never refused."""
        outer, self._real_lanes = self._real_lanes, None if is_fixed(count) else count
        yield
        self._real_lanes = outer

    def enclose(self, wrap: Callable[[Stmt], Stmt]) -> None:
        """Wrap the rest of the current scope."""
        self._scopes[-1].append(wrap)

    def let(self, value: Expr, name: str = "v") -> Expr:
        """Compute a value once, here."""
        if isinstance(value, int | Size | T.Var) or id(value) in self._held:
            return value
        dtype = tir.dtype_of(value)
        if not tir.can_bind(dtype):
            register = self.allocate(1, dtype, name)
            self.store(register, 0, value)
            held = register.load(0)
            return self._held.setdefault(id(held), held)
        variable = T.Var(name, dtype)
        self.enclose(lambda body: tir.bound(variable, value, body))
        return variable

    def allocate(self, count: int, dtype: str, name: str = "local", scope: str = "") -> Memory:
        """Small memory that is only ever indexed by constants stays in registers. `dtype` may be a vector."""
        scope, (element, _, lanes) = scope or self._register_scope, dtype.partition("x")
        if scope == "global" and lanes:  # TVM 0.19 merges such allocations, and fails on unlike vector types
            return _Vectors(self.allocate(count * int(lanes), element, name, scope).buffer, dtype)
        memory = tir.buffer([count], dtype, name, scope)
        if count:
            self.enclose(lambda body: tir.allocated(memory, count, dtype, body))
        return Memory(memory, dtype)

    def borrow(self, count: Expr, dtype: str, name: str, on_gpu: bool = False) -> Memory:
        """Memory of any size, open or not, for the rest of this scope.

        A GPU's kernels take it from the host.
        """
        memory = tir.buffer([count if is_fixed(count) else LARGEST], dtype, name, "global")
        elements = count if is_fixed(count) else T.max(convert(index(count), "int64"), 1)
        size = elements * (tvm.DataType(dtype).bits // 8)
        self.enclose(lambda body: tir.borrowed(memory, size, body, on_gpu))
        return Memory(memory, dtype)

    def rebased(self, memory: Memory, start: Expr) -> Memory:
        """The memory from `start` on. Unlike `Shifted` it is a pointer, which spares a tight loop the add."""
        buffer, pointer = tir.buffer([LARGEST], memory.dtype, "rebased", "global", 1), memory.address(start)
        self.enclose(lambda body: tir.placed(buffer, pointer, body))
        return Memory(buffer, memory.dtype)

    def scratch(self, count: int, dtype: str, name: str, first: Expr | None = None) -> Memory:
        """CPU memory that is allocated, and given its `first` element, once in the innermost `task_scope`."""
        open_scopes, self._scopes = self._scopes, self._scopes[: self._task_depth + 1]
        memory = self.borrow(count, dtype, name)
        if first is not None:
            self.store(memory, 0, index(first))
        self._scopes = open_scopes
        return memory

    @property
    def is_in_task(self) -> bool:
        return self._task_depth > 0

    @contextmanager
    def task_scope(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        """The code that one thread runs for all its tiles."""
        with self.scope(wrap):
            outer, self._task_depth = self._task_depth, len(self._scopes) - 1
            yield
            self._task_depth = outer

    @contextmanager
    def scope(self, wrap: Callable[[Stmt], Stmt] = lambda body: body) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self.finish()
        self.emit(wrap(body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        assert condition is not False
        with self.scope(lambda body: body if condition is True else T.IfThenElse(condition, body, None)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else branch of the `when` just before it."""
        branch: Any = self._scopes[-1].pop()
        with self.scope(lambda body: T.IfThenElse(branch.condition, branch.then_case, body)):
            yield

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self.scope(lambda body: T.While(condition, body))

    def _loop(self, extent: Expr, name: str, kind: Any) -> Iterator[Expr]:
        if isinstance(extent, int) and extent <= 1:
            if extent == 1:
                with self.scope():
                    yield 0
            return
        variable = T.Var(name, "int32")
        with self.scope(lambda body: T.For(variable, _LANES[0], index(extent), kind, body)):
            yield variable

    def serial(self, extent: Expr, name: str = "i") -> Iterator[Expr]:
        return self._loop(extent, name, T.ForKind.SERIAL)

    def unrolled(self, extent: int, name: str = "u") -> Iterator[Expr]:
        return self._loop(extent, name, T.ForKind.UNROLLED)

    def parallel(self, extent: int, name: str = "task") -> Iterator[Expr]:
        return self._loop(extent, name, T.ForKind.PARALLEL)

    def grid(self, shape: Sequence[int], name: str = "i") -> Iterator[list[Expr]]:
        """Nested serial loops."""
        if not shape:
            yield []
            return
        for first in self.serial(shape[0], name):
            for rest in self.grid(shape[1:], name):
                yield [first, *rest]

    def finish(self) -> Stmt:
        """Close the innermost scope, and return it as one statement."""
        following: list[Stmt] = []
        for item in reversed(self._scopes.pop()):
            following = [item, *following] if isinstance(item, T.Stmt) else [item(_sequence(following))]
        return _sequence(following)


def _sequence(statements: list[Stmt]) -> Stmt:
    if not statements:
        return T.Evaluate(_LANES[0])
    return statements[0] if len(statements) == 1 else T.SeqStmt(statements)
