cmake_minimum_required(VERSION 3.18)
project(relayq_cuda_plugin CXX)

set(TVM_ROOT "" CACHE PATH "The installed tvm package (0.19), with its include/, src/ and 3rdparty/")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")

# Takes the driver's soname, so that CUDA modules can be built and exported where no driver is installed.
add_library(no_driver SHARED no_driver.cc)
set_target_properties(no_driver PROPERTIES NO_SONAME ON)
target_link_options(no_driver PRIVATE "-Wl,-soname,libcuda.so.1")

if(NOT TVM_ROOT)
  message(STATUS "TVM_ROOT is not set: building only libno_driver.so, which is all that TVM 0.27 needs")
  return()
endif()

find_package(CUDAToolkit REQUIRED)

# TVM's own symbols stay undefined: they come from libtvm.so or libtvm_runtime.so, whichever is loaded.
add_library(tvm_headers INTERFACE)
target_include_directories(tvm_headers SYSTEM INTERFACE
  "${TVM_ROOT}/include" "${TVM_ROOT}/src" "${TVM_ROOT}/3rdparty/dlpack/include"
  "${TVM_ROOT}/3rdparty/dmlc-core/include" "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(tvm_headers INTERFACE NDEBUG "DMLC_USE_LOGGING_LIBRARY=<tvm/runtime/logging.h>")
target_compile_options(tvm_headers INTERFACE -O1 -fvisibility=hidden)

# What running a module needs: TVM's CUDA runtime, unchanged, from the sources that the wheel ships.
add_library(tvm_cuda_runtime MODULE module.cc
  "${TVM_ROOT}/src/runtime/cuda/cuda_device_api.cc" "${TVM_ROOT}/src/runtime/cuda/cuda_module.cc")
target_link_libraries(tvm_cuda_runtime PRIVATE tvm_headers CUDA::cudart no_driver)

# What building a module needs as well.
add_library(tvm_cuda_codegen MODULE codegen.cc)
target_link_libraries(tvm_cuda_codegen PRIVATE tvm_headers)
