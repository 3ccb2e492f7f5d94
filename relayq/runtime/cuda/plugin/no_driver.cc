// The driver calls that TVM's CUDA runtime links to, for a machine with no NVIDIA driver.
//
// Creating and exporting a CUDA module calls none of them, but the runtime cannot load without them.
// Each fails as it would on a machine with no GPU.

namespace {
constexpr int kNoDevice = 100;  // CUDA_ERROR_NO_DEVICE
}

extern "C" {

int cuGetErrorName(int, const char** text) {
  *text = "CUDA_ERROR_NO_DEVICE (no NVIDIA driver is installed)";
  return 0;
}
int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

int cuDeviceGetName() { return kNoDevice; }
int cuFuncSetAttribute() { return kNoDevice; }
int cuLaunchKernel() { return kNoDevice; }
int cuLaunchKernelEx() { return kNoDevice; }
int cuMemsetD32_v2() { return kNoDevice; }
int cuModuleGetFunction() { return kNoDevice; }
int cuModuleGetGlobal_v2() { return kNoDevice; }
int cuModuleLoadData() { return kNoDevice; }
int cuModuleUnload() { return kNoDevice; }
int cuTensorMapEncodeTiled() { return kNoDevice; }
}
