"""Tensors that stay on the GPU, exchanged with any library through DLPack."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.cuda.streams import call_on_stream, current_stream
from relayq.runtime.executor import DEVICE_TYPES

_NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}

CUDA = DEVICE_TYPES["cuda"]
NO_STREAM = -1
"""Asks for a tensor with no ordering of work."""

_UNCONSUMED = b"dltensor"
_Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# Capsules go by address, since one that is being destroyed must not gain a reference.
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_capsule_is = _python_function("PyCapsule_IsValid", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
_new_capsule = _python_function(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, _Destructor
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> np.dtype:
        """TVM 0.19 describes bool as an unsigned integer of one bit."""
        return np.dtype(bool if self.bits == 1 else f"{_NUMPY_KINDS[self.kind]}{self.bits // 8}")


class _ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", _Destructor))


@_Destructor
def _release(capsule: int) -> None:
    if _capsule_is(capsule, _UNCONSUMED):
        address = _capsule_pointer(capsule, _UNCONSUMED)
        _ManagedTensor.from_address(address).deleter(address)


def capsule(managed_tensor: ctypes.c_void_p) -> Any:
    """What `__dlpack__` returns. If no library takes the tensor, it is released with the capsule."""
    return _new_capsule(managed_tensor, _UNCONSUMED, _release)


def export(owner: Any, address: int) -> Any:
    """A capsule for GPU memory that lasts as long as `owner`, which has its shape, type and device.

    NumPy makes it, of an array that nothing reads: its deleter is safe on any thread and at exit.
    """
    interface = {"version": 3, "shape": owner.shape, "typestr": owner.dtype.str, "data": (address, False)}
    made = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    DLTensor.from_address(_capsule_pointer(id(made), _UNCONSUMED)).device = owner.__dlpack_device__()
    return made


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == CUDA


class GpuInput:
    """A borrowed tensor. Asking for it makes its library order its pending work before the current stream."""

    def __init__(self, name: str, value: Any, is_ready: bool = False) -> None:
        # It keeps the memory alive.
        self._capsule = value.__dlpack__() if is_ready else value.__dlpack__(stream=current_stream())
        header = DLTensor.from_address(_capsule_pointer(id(self._capsule), _UNCONSUMED))
        self.shape: tuple[int, ...] = tuple(header.shape[: header.ndim])
        self.ndim = header.ndim
        if header.kind not in _NUMPY_KINDS:
            raise RelayqError(f"Input {name!r} has a dtype that no module takes. Convert it to float32.")
        self.dtype = header.dtype
        self.address, self.gpu = (header.data or 0) + header.byte_offset, header.device[1]
        for axis, extent in enumerate(self.shape):
            if header.strides and extent > 1 and header.strides[axis] != math.prod(self.shape[axis + 1 :]):
                raise RelayqError(f"Input {name!r} is not contiguous. Pass a contiguous copy of it.")

    def copy_to(self, address: int) -> None:
        if size := math.prod(self.shape) * self.dtype.itemsize:
            addresses = ctypes.c_uint64(address), ctypes.c_uint64(self.address)
            call_on_stream("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(size))
