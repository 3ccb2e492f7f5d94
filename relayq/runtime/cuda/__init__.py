"""The CUDA toolkit, the driver, and each TVM's CUDA runtime. Native code is built and loaded on first use."""
