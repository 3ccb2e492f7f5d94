"""Tensors that stay on the GPU, exchanged with any library through DLPack."""

import ctypes
import math
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.cuda.toolkit import call_driver, use_gpu
from relayq.runtime.executor import DEVICE_TYPES

_NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}

_DEFAULT_STREAM = 1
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


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DEVICE_TYPES["cuda"]


class GpuInput:
    """A borrowed tensor. Asking for it makes its library order its pending work before the default stream."""

    def __init__(self, name: str, value: Any) -> None:
        self._capsule = value.__dlpack__(stream=_DEFAULT_STREAM)  # Keeps the memory alive.
        header = DLTensor.from_address(_capsule_pointer(id(self._capsule), _UNCONSUMED))
        self.shape: tuple[int, ...] = tuple(header.shape[: header.ndim])
        self.ndim = header.ndim
        if header.kind not in _NUMPY_KINDS:
            raise RelayqError(f"Input {name!r} has a dtype that no module takes. Convert it to float32.")
        self.dtype = header.dtype
        self._address = (header.data or 0) + header.byte_offset
        if header.device[1] != 0:
            raise RelayqError(f"Input {name!r} is on GPU {header.device[1]}. Move it to GPU 0, the module's.")
        for axis, extent in enumerate(self.shape):
            if header.strides and extent > 1 and header.strides[axis] != math.prod(self.shape[axis + 1 :]):
                raise RelayqError(f"Input {name!r} is not contiguous. Pass a contiguous copy of it.")

    def copy_to(self, address: int) -> None:
        use_gpu()
        size = ctypes.c_size_t(math.prod(self.shape) * self.dtype.itemsize)
        call_driver(
            "cuMemcpyDtoDAsync_v2", ctypes.c_uint64(address), ctypes.c_uint64(self._address), size, None
        )
