"""Everything that differs between the TIR of TVM 0.19 and that of current TVM."""

import ctypes
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te

from relayq.runtime.executor import DEVICE_TYPES

_CURRENT = hasattr(tvm, "tirx")

T: Any = tvm.tirx if _CURRENT else tvm.tir
Expr = Any  # a TIR expression; an index may also be a Python int
Stmt = Any

LLVM_VERSION: int = tvm.target.codegen.llvm_version_major()


# TVM takes an object of this class wherever it takes an expression, and calls its `asobject`.
Convertible: Any = tvm.runtime.ObjectConvertible if _CURRENT else tvm.runtime.ObjectGeneric


def dtype_of(value: Expr) -> str:
    """With its lanes, as in "float32x16"."""
    return str(value.ty if _CURRENT else value.dtype)


def buffer(shape: Sequence[int], dtype: str, name: str, scope: str = "", alignment: int = -1) -> Any:
    extra = {"layout": None} if _CURRENT else {}
    return T.decl_buffer(tuple(shape), dtype, name, scope=scope, data_alignment=alignment, **extra)


def allocated(memory: Any, count: int, dtype: str, body: Stmt) -> Stmt:
    if _CURRENT:
        return T.SeqStmt([T.AllocBuffer(memory), body])
    # No DeclBuffer: unrolling a loop around one declares it twice, which `relay.build` rejects.
    return T.Allocate(memory.data, dtype, [count], T.const(True), body)


# The number and the architecture of the GPU that TVM has made current, for which TIR has no names. A module
# is not linked to the driver, so they look it up among the loaded libraries (6 is RTLD_NOW | RTLD_NOLOAD).
_GPU_QUERIES = """
@relayq_driver = private constant [13 x i8] c"libcuda.so.1\\00"
@relayq_get_device = private constant [15 x i8] c"cuCtxGetDevice\\00"
@relayq_get_attribute = private constant [21 x i8] c"cuDeviceGetAttribute\\00"
@relayq_copy_to_host = private constant [16 x i8] c"cuMemcpyDtoH_v2\\00"
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)

define i32 @relayq_current_gpu() {
  %number = alloca i32
  store i32 0, ptr %number
  %driver = call ptr @dlopen(ptr @relayq_driver, i32 6)
  %ask = call ptr @dlsym(ptr %driver, ptr @relayq_get_device)
  %is_there = icmp ne ptr %ask, null
  br i1 %is_there, label %call, label %done
call:
  call i32 %ask(ptr %number)
  br label %done
done:
  %found = load i32, ptr %number
  ret i32 %found
}

define i32 @relayq_fetch_float(ptr %to, ptr %from) {
  %driver = call ptr @dlopen(ptr @relayq_driver, i32 6)
  %copy = call ptr @dlsym(ptr %driver, ptr @relayq_copy_to_host)
  %status = call i32 %copy(ptr %to, ptr %from, i64 4)
  ret i32 %status
}

define i32 @relayq_gpu_architecture() {
  %major = alloca i32
  %minor = alloca i32
  store i32 0, ptr %major
  store i32 0, ptr %minor
  %driver = call ptr @dlopen(ptr @relayq_driver, i32 6)
  %ask = call ptr @dlsym(ptr %driver, ptr @relayq_get_attribute)
  %is_there = icmp ne ptr %ask, null
  br i1 %is_there, label %call, label %done
call:
  %gpu = call i32 @relayq_current_gpu()
  call i32 %ask(ptr %major, i32 75, i32 %gpu) ; CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  call i32 %ask(ptr %minor, i32 76, i32 %gpu)
  br label %done
done:
  %tens = load i32, ptr %major
  %ones = load i32, ptr %minor
  %round = mul i32 %tens, 10
  %found = add i32 %round, %ones
  ret i32 %found
}
"""


def with_gpu_queries(body: Stmt) -> Stmt:
    return with_llvm(body, _GPU_QUERIES)


def fetch_float(to: Expr, on_gpu: Expr) -> Stmt:
    """Within `with_gpu_queries`: copy what lies there once the default stream's work is done."""
    status = T.call_extern("int32", "relayq_fetch_float", to, on_gpu)
    return T.IfThenElse(status != 0, raised("CUDA failed to give the condition of a loop"), None)


def borrowed(memory: Any, size: Expr, body: Stmt, on_gpu: bool = False) -> Stmt:
    """`size` bytes from the running thread's pool.

    TVM would hoist an allocation out of the thread's code, and past the variables that give its size.
    """
    number = T.call_extern("int32", "relayq_current_gpu") if on_gpu else T.const(0, "int32")
    device = T.const(DEVICE_TYPES["cuda" if on_gpu else "cpu"], "int32"), number
    hints = T.const(1, "int32"), T.const(8, "int32")
    size = T.const(size, "uint64") if isinstance(size, int) else T.Cast("uint64", size)
    failed = T.Evaluate(T.tvm_throw_last_error())
    guarded = [T.IfThenElse(T.isnullptr(memory.data), failed, None), body]
    rest = [*guarded, T.IfThenElse(T.TVMBackendFreeWorkspace(*device, memory.data) != 0, failed, None)]
    whole = placed(memory, T.TVMBackendAllocWorkspace(*device, size, *hints), T.SeqStmt(rest))
    return with_gpu_queries(whole) if on_gpu else whole


def placed(memory: Any, pointer: Expr, body: Stmt) -> Stmt:
    """Within `body`, the buffer starts at `pointer`."""
    if _CURRENT:
        return T.SeqStmt([T.DeclBuffer(memory, data=pointer), body])
    return T.LetStmt(memory.data, pointer, body)


def can_bind(dtype: str) -> bool:
    """TVM 0.19 gives each bound variable a debug record, which LLVM 22 rejects for all but integers.

    Current TVM's simplifier substitutes a bound value at each use, which takes exponential time on a chain.
    """
    return dtype in ("int32", "int64")


def bound(variable: Expr, value: Expr, body: Stmt) -> Stmt:
    return T.SeqStmt([T.Bind(variable, value), body]) if _CURRENT else T.LetStmt(variable, value, body)


def text(value: str) -> Expr:
    return (tvm.ir if _CURRENT else T).StringImm(value)


def with_exact_cuda_floats(body: Stmt) -> Stmt:
    """TVM 0.19 prints the floats of CUDA source to 7 digits, which changes some. These it gets as bits."""
    if _CURRENT:
        return body

    def as_bits(literal: Expr) -> Expr | None:
        value = np.float32(literal.value)
        if literal.dtype != "float32" or np.float32(f"{value:e}") == value:
            return None
        return T.call_pure_extern("float32", "__int_as_float", T.const(int(value.view("int32")), "int32"))

    return T.stmt_functor.ir_transform(body, None, as_bits, ["FloatImm"])


def in_section(body: Stmt, section: str, content: bytes) -> Stmt:
    """Have the object file that `body` is compiled into hold `content`, in a section of that name."""
    symbol = f"relayq_data_{hashlib.sha256(content).hexdigest()[:16]}"
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    source = f'@{symbol} = weak constant [{len(content)} x i8] c"{escaped}", section "{section}", align 1\n'
    return with_llvm(body, source)


def with_llvm(body: Stmt, source: str) -> Stmt:
    """Link LLVM IR into the module that `body` is compiled into. Its functions are inlined."""
    return T.AttrStmt(T.const(0, "int32"), "pragma_import_llvm", text(source), body)


def outlined(body: Stmt, name: str) -> Stmt:
    """As a call of a function of its own, which is never inlined."""
    return T.AttrStmt(T.const(0, "int32"), "compute_scope", text(name), body)


def raised(message: str) -> Stmt:
    """End the kernel with an error. TVM 0.19 has assertions too, but a build may leave those out."""
    if _CURRENT:
        record = T.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", text("ValueError"), text(message))
    else:
        record = T.call_extern("void", "TVMAPISetLastError", text(message))
    return T.SeqStmt([T.Evaluate(record), T.Evaluate(T.tvm_throw_last_error())])


IS_ENTRY = "tirx.is_entry_func" if _CURRENT else "tir.is_entry_func"
NO_ARGUMENT_CHECKS = {"tirx.disable_assert" if _CURRENT else "tir.disable_assert": True}
"""The setting of a `PassContext`."""


def llvm_intrinsic(dtype: str, name: str, *args: Expr, overloads: int = 0, pure: bool = True) -> Expr:
    """`overloads` counts the leading arguments whose types select among the intrinsic's variants."""
    call = T.call_llvm_pure_intrin if pure else T.call_llvm_intrin
    return call(dtype, name, *(args if _CURRENT else (T.const(overloads, "uint32"), *args)))


def counter(name: str) -> Expr:
    """An int32 variable that is never negative.

    TVM 0.19 divides a value that may be by first adding its least, which overflows if that is near -2^31.
    """
    return (T.Var if _CURRENT else T.SizeVar)(name, "int32")


def hidden(value: Expr, floor: Expr | None = None) -> Expr:
    """The same integer, which TVM neither looks into nor works out again at each use. LLVM does look.

    With a `floor`, the greater of the two.
    """
    dtype = dtype_of(value)
    floor = T.const(int(np.iinfo(dtype).min), dtype) if floor is None else floor
    return llvm_intrinsic(dtype, "llvm.smax", value, floor, overloads=2, pure=False)


def masked(access: str, dtype: str, *operands: Expr) -> Expr:
    """A "load" takes an address, a mask and the other lanes' values. A "store": values, address and mask."""
    arguments = list(operands)
    if LLVM_VERSION < 22:  # which took the alignment as an operand
        arguments.insert(1 if access == "load" else 2, T.const(1, "int32"))
    return llvm_intrinsic(dtype, f"llvm.masked.{access}", *arguments, overloads=len(arguments), pure=False)


def prefetch(address: Expr, locality: int) -> Expr:
    arguments = address, *(T.const(n, "int32") for n in (0, locality, 1))  # a read, of data
    return llvm_intrinsic(
        "void" if _CURRENT else "int32", "llvm.prefetch", *arguments, overloads=4, pure=False
    )


def module_of(functions: Mapping[str, Sequence[te.Tensor]]) -> Any:
    """One IRModule, with a function for each list of input and output tensors."""
    named = {
        name: te.create_prim_func(list(tensors)).with_attr("global_symbol", name)
        for name, tensors in functions.items()
    }
    return tvm.IRModule(named)


def build_module(functions: Mapping[str, Sequence[te.Tensor]], target: Any) -> Any:
    return (T.build if _CURRENT else tvm.build)(module_of(functions), target=target)


def compile_functions(
    functions: Mapping[str, Sequence[te.Tensor]], target: Any
) -> dict[str, Callable[..., None]]:
    module = build_module(functions, target)
    return {name: module[name] for name in functions}


def empty(shape: Sequence[int], dtype: str, device: Any) -> Any:
    return (tvm.runtime.empty if _CURRENT else tvm.nd.empty)(tuple(shape), dtype, device)


def to_device(array: np.ndarray, device: Any) -> Any:
    return empty(array.shape, array.dtype.name, device).copyfrom(array)


def use_gpu_stream(stream: int) -> None:
    """For this thread's launches on GPU 0. TVM 0.19 would cut a plain int to 32 bits."""
    tvm.cuda().set_raw_stream(stream if _CURRENT else ctypes.c_void_p(stream))
