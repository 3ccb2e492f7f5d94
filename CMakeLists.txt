# Builds the plugin that adds CUDA to a TVM 0.19 built without it:
#
#   cmake -B build -DTVM_ROOT="$(python -c 'import tvm; print(tvm.__path__[0])')"
#   cmake --build build
#
# relayq runs the same build by itself on first use, which is why the sources live in the package.
cmake_minimum_required(VERSION 3.18)
project(relayq CXX)
add_subdirectory(relayq/runtime/cuda/plugin)
