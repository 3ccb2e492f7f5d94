// Lets Python wrap compiled kernels in one of TVM's CUDA modules.
#include <dmlc/json.h>
#include <tvm/runtime/registry.h>

#include <sstream>
#include <string>
#include <unordered_map>

#include "runtime/cuda/cuda_module.h"

namespace {
tvm::runtime::Module CudaModule(std::string image, std::string format, std::string signatures_json,
                                std::string source) {
  std::istringstream stream(signatures_json);
  std::unordered_map<std::string, tvm::runtime::FunctionInfo> signatures;
  dmlc::JSONReader(&stream).Read(&signatures);
  return tvm::runtime::CUDAModuleCreate(image, format, signatures, source);
}
}  // namespace

TVM_REGISTER_GLOBAL("relayq.cuda_module").set_body_typed(CudaModule);
