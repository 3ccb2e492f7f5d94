"""The C API of TVM 0.19's runtime.

TVM's Python package cannot be imported without the compiler, and spends tens of microseconds on a call.
This loads the same library file as the package does, so either may come first in a process.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayq.runtime import installed
from relayq.runtime.cuda import dlpack

_INT, _NULL, _DEVICE, _OBJECT, _MODULE, _FUNCTION, _STRING, _TENSOR = 0, 4, 6, 8, 9, 10, 11, 13
_KINDS = {"i": 0, "u": 1, "f": 2, "b": 1}

_library = ctypes.CDLL(installed.runtime_library(), ctypes.RTLD_GLOBAL)
_library.TVMGetLastError.restype = ctypes.c_char_p
_library.TVMArrayCopyFromBytes.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_library.TVMArrayCopyToBytes.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class DeviceId(NamedTuple):
    kind: int
    number: int = 0

    def wait(self) -> None:
        _check(_library.TVMSynchronize(self.kind, self.number, None))

    def use_stream(self, stream: int) -> None:
        _check(_library.TVMSetStream(self.kind, self.number, ctypes.c_void_p(stream)))


class _Value(ctypes.Union):
    _fields_ = (
        ("integer", ctypes.c_int64),
        ("handle", ctypes.c_void_p),
        ("text", ctypes.c_char_p),
        ("device", ctypes.c_int32 * 2),
    )


class Object:
    """An owned reference to an object of the runtime."""

    code = _OBJECT
    _free = _library.TVMObjectFree

    def __init__(self, handle: int | None) -> None:
        self.handle = ctypes.c_void_p(handle)

    def __del__(self) -> None:
        self._free(self.handle)


class Function(Object):
    code = _FUNCTION

    def __call__(self, *arguments: Any) -> Any:
        return self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        """This function with its arguments converted once, for one thread at a time to call."""
        values = (_Value * len(arguments))()
        codes = (ctypes.c_int * len(arguments))(*map(_convert, arguments, values))
        result, code = _Value(), ctypes.c_int()
        packed = (self.handle, values, codes, len(arguments), ctypes.byref(result), ctypes.byref(code))

        def call(_kept_alive: Any = (self, arguments)) -> Any:
            _check(_library.TVMFuncCall(*packed))
            return None if code.value == _NULL else _result(result, code.value)

        return call


class Module(Object):
    code = _MODULE

    def find(self, name: str) -> Function | None:
        handle = ctypes.c_void_p()
        _check(_library.TVMModGetFunction(self.handle, name.encode(), True, ctypes.byref(handle)))
        return Function(handle.value) if handle else None

    def __getitem__(self, name: str) -> Function:
        found = self.find(name)
        if found is None:
            raise RuntimeError(f"the module has no function {name!r}")
        return found


class Tensor(Object):
    code = _TENSOR
    _free = _library.TVMArrayFree

    def __init__(self, handle: int | None) -> None:
        super().__init__(handle)
        header = ctypes.cast(self.handle, ctypes.POINTER(dlpack.DLTensor)).contents
        self._header = header
        self.shape: tuple[int, ...] = tuple(header.shape[: header.ndim])
        self.dtype = header.dtype

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: np.dtype, device: DeviceId) -> "Tensor":
        handle, extents = ctypes.c_void_p(), (ctypes.c_int64 * len(shape))(*shape)
        kind, bits = _KINDS[dtype.kind], 1 if dtype.kind == "b" else dtype.itemsize * 8
        _check(_library.TVMArrayAlloc(extents, len(shape), kind, bits, 1, *device, ctypes.byref(handle)))
        return cls(handle.value)

    @classmethod
    def holding(cls, array: np.ndarray, device: DeviceId) -> "Tensor":
        tensor = cls.empty(array.shape, array.dtype, device)
        tensor.write(array)
        return tensor

    def write(self, array: Any) -> None:
        if not isinstance(array, np.ndarray):
            array.copy_to(self._header.data)
        elif array.size:
            _check(_library.TVMArrayCopyFromBytes(self.handle, array.ctypes.data, array.nbytes))

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        _check(_library.TVMArrayCopyToBytes(self.handle, array.ctypes.data, array.nbytes))
        return array

    def __dlpack__(self, stream: Any = None) -> Any:
        managed = ctypes.c_void_p()
        _check(_library.TVMArrayToDLPack(self.handle, ctypes.byref(managed)))
        return dlpack.capsule(managed)

    def __dlpack_device__(self) -> tuple[int, ...]:
        return tuple(self._header.device)


def function(name: str) -> Function:
    handle = ctypes.c_void_p()
    _check(_library.TVMFuncGetGlobal(name.encode(), ctypes.byref(handle)))
    return Function(handle.value)


def _convert(argument: Any, value: _Value) -> int:
    if isinstance(argument, Object):
        value.handle = argument.handle
        return argument.code
    if isinstance(argument, DeviceId):
        value.device = tuple(argument)
        return _DEVICE
    if isinstance(argument, str):
        value.text = argument.encode(errors="surrogateescape")
        return _STRING
    value.integer = argument
    return _INT


def _result(value: _Value, code: int) -> Any:
    if code == _STRING:
        return value.text.decode()
    for kind in (Tensor, Object, Module, Function):
        if code == kind.code:
            return kind(value.handle)
    return value.integer


def _check(status: int) -> None:
    if status:
        raise RuntimeError(_library.TVMGetLastError().decode(errors="replace"))
