"""Makes TVM 0.27 compile CUDA ahead of time.

Left alone it exports CUDA source, to be compiled with fast math by whoever loads the module.
"""

import functools
from typing import Any

import tvm
import tvm.support.nvcc  # Registers TVM's own compile callback, which must not come after ours.
import tvm_ffi

from relayq.kernels.cuda.machine import architectures
from relayq.runtime.cuda import loader, toolkit

_COMPILER = "tvm_callback_cuda_compile"


@functools.cache
def register() -> None:
    """Have every CUDA build from here on hold machine code, whether or not this machine has a GPU."""
    generate = tvm_ffi.get_global_func("target.build.cuda")

    def build_module(module: Any, target: Any) -> Any:
        toolkit.require_nvcc()
        if not tvm.runtime.enabled("cuda"):  # Only the runtime's own kind of module can hold machine code.
            loader.load_relax_runtime()
        with target:
            return generate(module, target)

    tvm_ffi.register_global_func("target.build.cuda", build_module, override=True)
    if tvm_ffi.get_global_func(_COMPILER).same_as(tvm.support.nvcc.tvm_callback_cuda_compile):  # not a user's
        tvm_ffi.register_global_func(_COMPILER, _compile, override=True)


def _compile(source: str) -> bytearray:
    # With no current target, this is a module that was exported as source and is being loaded.
    return toolkit.compile_kernels(source, architectures(tvm.target.Target.current(allow_none=True)))
