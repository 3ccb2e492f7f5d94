"""Export a module, then run it from Python and from C++. Neither needs TVM's compiler.

python tutorials/deploy.py relayq-demo/resnet18.onnx relayq-demo/calibration relayq-demo
"""

import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

import relayq
from relayq.data import batches
from relayq.hosts.installed import host_name


def compiler_flags() -> list[str]:
    """Where the installed TVM keeps its headers and its runtime library."""
    tvm = files("tvm")
    if host_name() == "relay":
        headers = [tvm / "include", tvm / "3rdparty/dlpack/include", tvm / "3rdparty/dmlc-core/include"]
        libraries = [tvm / "libtvm_runtime.so"]
    else:
        headers = [files("tvm_ffi") / "include"]
        libraries = [files("tvm_ffi") / "lib/libtvm_ffi.so", tvm / "lib/libtvm_runtime.so"]
    search = [f"-Wl,-rpath,{Path(str(library)).parent}" for library in libraries]
    return [*(f"-I{folder}" for folder in headers), "-Wl,--no-as-needed", *map(str, libraries), *search]


def main(model: str, data: str, folder: str) -> None:
    module, program = Path(folder, "deployed.so").absolute(), Path(folder, "deploy").absolute()

    # "cpu" is this machine. For others, name them, as in "cpu:haswell,cascadelake".
    qmod = relayq.quantize(relayq.from_onnx(model), dataset=data)
    relayq.build(qmod, "cpu").export_library(module)

    # From Python: arrays in, by position or name, and arrays out. Shapes and dtypes are checked.
    loaded = relayq.load(module)
    (image,) = next(batches(data, {port.name: port for port in loaded.inputs})).arrays.values()
    from_python = loaded(image)

    # From C++, with TVM's runtime library alone.
    source = Path(__file__).with_name(f"deploy_{host_name()}.cc")
    command = ["c++", "-std=c++17", str(source), "-o", str(program), *compiler_flags()]
    print(shlex.join(command))
    subprocess.run(command, check=True)
    output = subprocess.check_output([program, module, *map(str, image.shape)], input=image.tobytes())
    from_cpp = np.frombuffer(output, np.float32).reshape(from_python.shape)

    print(f"Python says class {from_python.argmax()}, and C++ says class {from_cpp.argmax()}")
    print(f"largest difference: {np.abs(from_python - from_cpp).max()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
