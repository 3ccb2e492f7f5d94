"""Adds CUDA to a TVM 0.19 that was built without it. A TVM that has CUDA is left as it is."""

import ctypes
import functools
import json
from typing import Any

import tvm
from tvm.contrib import nvcc

from relayq.kernels.cuda.machine import architectures
from relayq.runtime import installed
from relayq.runtime.cuda import loader, native, toolkit

_BUILDER = "target.build.cuda"
_COMPILER = "tvm_callback_cuda_compile"
_HALF_TANH = "CUDA_UNSUPPORTED_HALF_MATH_UNARY(htanh, tanhf)"  # CUDA has had its own since 12.8.


def register() -> None:
    """Make TVM load the plugin when it first builds for CUDA, loads a CUDA module or touches a GPU."""
    if tvm.get_global_func(_BUILDER, allow_missing=True):
        return
    tvm.register_func(_BUILDER, _build_module)
    if (
        tvm.get_global_func(_COMPILER).handle.value == nvcc.tvm_callback_cuda_compile.handle.value
    ):  # not a user's
        tvm.register_func(_COMPILER, _compile, override=True)
    if tvm.runtime.enabled("cuda"):
        return
    _load_on_first_call(loader.MODULE_LOADER)
    # Asking whether a GPU exists must not fail or start a build on a machine that could not use one.
    if toolkit.driver() and (native.folder(installed.tvm_folder()).is_dir() or not native.missing_tools()):
        _load_on_first_call(loader.DEVICE_API)


def _load_on_first_call(name: str) -> None:
    def forward(*arguments: Any) -> Any:
        loader.load_plugin()
        return tvm.get_global_func(name)(*arguments)

    tvm.register_func(name, forward)


@functools.cache
def _load_compiler() -> None:
    loader.load_plugin()
    ctypes.CDLL(str(loader.plugin_folder() / "libtvm_cuda_codegen.so"))


def _compile(source: str, target: Any) -> bytearray:
    return toolkit.compile_kernels(source, architectures(target))


def _build_module(module: Any, target: Any) -> Any:
    toolkit.require_nvcc()
    _load_compiler()
    names, kernels = zip(*module.functions_items(), strict=True)
    source = tvm.get_global_func("relayq.cuda_source")(list(names), list(kernels))
    source = source.replace(
        _HALF_TANH, f"#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208\n{_HALF_TANH}\n#endif"
    )
    if postprocess := tvm.get_global_func("tvm_callback_cuda_postproc", allow_missing=True):
        source = postprocess(source, target)
    signatures = {
        str(kernel.attrs["global_symbol"]): {
            "name": "",
            "arg_types": [str(parameter.dtype) for parameter in kernel.params],
            "launch_param_tags": [str(tag) for tag in kernel.attrs["tir.kernel_launch_params"]],
        }
        for kernel in kernels
    }
    with target:
        image = tvm.get_global_func(_COMPILER)(source, target)
    return tvm.get_global_func("relayq.cuda_module")(image, "cubin", json.dumps(signatures), source)
