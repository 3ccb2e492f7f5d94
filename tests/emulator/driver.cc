// The calls that TVM and relayq make to libcuda.so.1 and libcudart.so.13, served by the emulated GPU.
// Work runs at once, on the calling thread, unless its stream is being captured.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>

#include "machine.h"

// From libzstd, whose header few machines have.
extern "C" size_t ZSTD_decompress(void* destination, size_t capacity, const void* source, size_t bytes);

using namespace emulator;

struct CUmod_st {
  std::map<std::string, Kernel> kernels;
};
struct CUgraph_st {
  int device = 0;
  std::vector<std::function<void()>> steps;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  std::unique_ptr<CUgraph_st> capture;
  bool is_strict = false;
};
struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

constexpr int kDevices = 2;
constexpr size_t kMemoryBytes = 16ull << 30;
constexpr int kMaxDynamicShared = 99 << 10;  // The least of any GPU from sm_80 on.

std::mutex device_mutex;
thread_local int open_captures = 0;  // Those in a mode that forbids allocating.
thread_local CUcontext current_context = nullptr;
char last_fault[1024] = "no error";

// Runs `body` with the device to itself, and turns a fault into an error code.
template <class Status, class Body>
Status Guarded(Body body) {
  std::lock_guard lock(device_mutex);
  try {
    body();
    return Status(0);
  } catch (const std::exception& fault) {
    std::snprintf(last_fault, sizeof last_fault, "emulator: %s", fault.what());
    return Status(CUDA_ERROR_LAUNCH_FAILED);
  }
}

void RefuseDuringCapture(const std::string& call) {
  if (open_captures) throw Fault(call + " is not allowed while a stream is being captured");
}

bool IsCreated(CUstream stream) {
  return stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD;
}

bool IsCapturing(CUstream stream) { return IsCreated(stream) && stream->capture; }

void Submit(CUstream stream, std::function<void()> step) {
  if (IsCapturing(stream)) return stream->capture->steps.push_back(std::move(step));
  step();
}

template <class Field>
Field Read(const char* bytes) {
  Field field;
  std::memcpy(&field, bytes, sizeof field);
  return field;
}

int Architecture() {
  int arch = 75;
  if (const char* name = std::getenv("EMULATE_ARCH")) std::sscanf(name, "sm_%d", &arch);
  return arch;
}

// A fatbin is a 16-byte header and then entries, each with its own header and a payload of SASS or PTX.
// This takes the newest PTX that the device can run, or else the oldest.
std::string PtxOf(const char* image) {
  constexpr uint32_t kFatbinMagic = 0xBA55ED50, kPtxKind = 1, kLz4 = 0x2000, kZstd = 0x8000;
  if (image[0] == '/') return image;  // PTX as text starts with a comment.
  std::map<int, const char*> by_architecture;
  if (Read<uint32_t>(image) == kFatbinMagic) {
    const char *entry = image + Read<uint16_t>(image + 6), *end = entry + Read<uint64_t>(image + 8);
    for (; entry < end; entry += Read<uint32_t>(entry + 4) + Read<uint64_t>(entry + 8)) {
      if (Read<uint16_t>(entry) == kPtxKind && !(Read<uint64_t>(entry + 40) & kLz4))
        by_architecture[Read<uint32_t>(entry + 28)] = entry;
    }
  }
  if (by_architecture.empty()) throw Fault("the module holds no PTX from CUDA 13");
  auto too_new = by_architecture.upper_bound(Architecture());
  const char* entry = (too_new == by_architecture.begin() ? too_new : --too_new)->second;
  const char* payload = entry + Read<uint32_t>(entry + 4);
  if (!(Read<uint64_t>(entry + 40) & kZstd)) return {payload, Read<uint64_t>(entry + 8)};
  std::string ptx(Read<uint64_t>(entry + 56), '\0');
  if (ZSTD_decompress(ptx.data(), ptx.size(), payload, Read<uint32_t>(entry + 16)) > ptx.size())
    throw Fault("the module's PTX is damaged");
  return ptx;
}

// With EMULATE_CALLS=FILE, each call that allocates, frees or waits appends its name to FILE.
void Note(const char* call) {
  if (const char* path = std::getenv("EMULATE_CALLS")) std::ofstream(path, std::ios::app) << call << '\n';
}

// The device of the current context.
int CurrentDevice() { return current_context ? reinterpret_cast<intptr_t>(current_context) - 1 : 0; }

void RequireDevice(int device, const char* what) {
  if (device != CurrentDevice()) throw Fault(std::string(what) + " belongs to another device");
}

// With EMULATE_COUNTERS=FILE, each launch appends a line of JSON to FILE.
void RunAndCount(const Launch& launch, bool replayed) {
  const char* path = std::getenv("EMULATE_COUNTERS");
  Counters counters;
  Run(launch, path ? &counters : nullptr);
  if (!path) return;
  const std::pair<const char*, uint64_t> fields[] = {
      {"blocks", uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]},
      {"threads", launch.block[0] * launch.block[1] * launch.block[2]},
      {"replayed", replayed},
      {"instructions", counters.instructions},
      {"shared_accesses", counters.shared_accesses},
      {"bank_conflicts", counters.bank_conflicts},
      {"load_bytes", counters.loads.bytes},
      {"load_sectors", counters.loads.sectors},
      {"store_bytes", counters.stores.bytes},
      {"store_sectors", counters.stores.sectors}};
  std::ofstream file(path, std::ios::app);
  file << "{\"kernel\": \"" << launch.kernel->name << '"';
  for (auto [name, value] : fields) file << ", \"" << name << "\": " << value;
  file << "}\n";
}

void CheckLimits(const Launch& launch) {
  const auto &grid = launch.grid, &block = launch.block;
  const uint64_t threads = uint64_t(block[0]) * block[1] * block[2];
  if (!threads || threads > launch.kernel->max_threads || block[2] > 64) throw Fault("invalid block size");
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535)
    throw Fault("invalid grid size");
  if (launch.dynamic_shared > launch.kernel->max_dynamic_shared) throw Fault("too much shared memory");
}

uint8_t* Bytes(const void* pointer, size_t bytes, bool on_device) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (IsDeviceAddress(address) != on_device) throw Fault("a host pointer and a device pointer are confused");
  return on_device ? DeviceBytes(address, bytes) : reinterpret_cast<uint8_t*>(address);
}

// Stores a result and reports success.
template <class Status = cudaError_t, class Result, class Value>
Status Answer(Result* result, Value value) {
  *result = value;
  return Status(0);
}

template <class Object>
cudaError_t Destroy(Object* object) {
  delete object;
  return cudaSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// ---- Two devices: small sm_75s, or as EMULATE_ARCH says. Modules of any architecture run. ----

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return Answer<CUresult>(count, kDevices); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Answer<CUresult>(context, reinterpret_cast<CUcontext>(intptr_t(device) + 1));
}
CUresult cuCtxGetDevice(CUdevice* device) { return Answer<CUresult>(device, CurrentDevice()); }
CUresult cuCtxSetCurrent(CUcontext context) { return Answer<CUresult>(&current_context, context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return Answer<CUresult>(context, current_context); }
CUresult cuDeviceGetName(char* name, int capacity, CUdevice) {
  std::snprintf(name, capacity, "CPU emulator");
  return CUDA_SUCCESS;
}
cudaError_t cudaGetDeviceCount(int* count) { return Answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return Answer(device, CurrentDevice()); }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  return cudaError_t(cuDevicePrimaryCtxRetain(&current_context, device));
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return Answer(free, *total = kMemoryBytes); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return Answer(properties, cudaDeviceProp{.totalGlobalMem = kMemoryBytes});
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int arch = Architecture();
  std::map<cudaDeviceAttr, int> values = {{cudaDevAttrComputeCapabilityMajor, arch / 10},
                                          {cudaDevAttrComputeCapabilityMinor, arch % 10},
                                          {cudaDevAttrMaxThreadsPerBlock, 1024},
                                          {cudaDevAttrMaxBlockDimX, 1024},
                                          {cudaDevAttrMaxBlockDimY, 1024},
                                          {cudaDevAttrMaxBlockDimZ, 64},
                                          {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
                                          {cudaDevAttrMaxRegistersPerBlock, 65536},
                                          {cudaDevAttrMultiProcessorCount, 1},
                                          {cudaDevAttrWarpSize, kLanes}};
  return Answer(value, values[attribute]);
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

// ---- Errors: whatever the code, the text is that of the last fault. ----

CUresult cuGetErrorName(CUresult, const char** text) { return Answer<CUresult>(text, last_fault); }
CUresult cuGetErrorString(CUresult, const char** text) { return Answer<CUresult>(text, last_fault); }
const char* cudaGetErrorName(cudaError_t) { return last_fault; }
const char* cudaGetErrorString(cudaError_t) { return last_fault; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// ---- Modules and launches ----

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Guarded<CUresult>([&] {
    *module = new CUmod_st{ParsePtx(PtxOf(static_cast<const char*>(image)))};
    for (auto& [name, kernel] : (*module)->kernels) kernel.device = CurrentDevice();
  });
}
CUresult cuModuleUnload(CUmodule module) { return CUresult(Destroy(module)); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Guarded<CUresult>([&] { *function = reinterpret_cast<CUfunction>(&module->kernels.at(name)); });
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return Guarded<CUresult>([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    if (value > kMaxDynamicShared) throw Fault("too much shared memory");
    reinterpret_cast<Kernel*>(function)->max_dynamic_shared = value;
  });
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void**) {
  return Guarded<CUresult>([&] {
    Launch launch{
        reinterpret_cast<Kernel*>(function), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared};
    CheckLimits(launch);
    RequireDevice(launch.kernel->device, "this kernel");
    for (auto [start, bytes] : launch.kernel->parameters) {
      launch.parameters.resize(start + bytes);
      std::memcpy(&launch.parameters[start], *arguments++, bytes);
    }
    Submit(stream, [launch, replayed = IsCapturing(stream)] { RunAndCount(launch, replayed); });
  });
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream,
                        arguments, extra);
}

// ---- Memory ----

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return Guarded<cudaError_t>([&] {
    RefuseDuringCapture("cudaMalloc");
    Note("allocate");
    *pointer = reinterpret_cast<void*>(DeviceAllocate(bytes));
  });
}
cudaError_t cudaFree(void* pointer) {
  return Guarded<cudaError_t>([&] {
    RefuseDuringCapture("cudaFree");
    Note("free");
    if (pointer) DeviceFree(reinterpret_cast<uint64_t>(pointer));
  });
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  Note("allocate");
  return Answer(pointer, std::aligned_alloc(256, bytes));
}
cudaError_t cudaFreeHost(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Guarded<cudaError_t>([&] {
    Submit(stream, [=] {
      uint8_t* destination = Bytes(to, bytes, kind & cudaMemcpyHostToDevice);
      std::memmove(destination, Bytes(from, bytes, kind & cudaMemcpyDeviceToHost), bytes);
    });
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CUresult(cudaMemcpyAsync(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes,
                                  cudaMemcpyDeviceToDevice, stream));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return CUresult(cudaMemcpyAsync(reinterpret_cast<void*>(to), from, bytes, cudaMemcpyHostToDevice, stream));
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CUresult(cudaMemcpyAsync(to, reinterpret_cast<void*>(from), bytes, cudaMemcpyDeviceToHost, stream));
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  if (open_captures) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return cuMemcpyDtoHAsync(to, from, bytes, nullptr);
}
CUresult cuMemAllocHost(void** pointer, size_t bytes) { return CUresult(cudaMallocHost(pointer, bytes)); }
CUresult cuMemFreeHost(void* pointer) { return CUresult(cudaFreeHost(pointer)); }

// ---- Streams, events and graphs ----

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return Answer(stream, new CUstream_st); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Destroy(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Guarded<cudaError_t>([&] {
    if (IsCapturing(stream)) RefuseDuringCapture("cudaStreamSynchronize");
    Note("wait");
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return Answer(event, new CUevent_st); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return Answer(&event->time, std::chrono::steady_clock::now());
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return Answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

CUresult cuEventCreate(CUevent* event, unsigned) { return CUresult(cudaEventCreate(event)); }
CUresult cuEventDestroy(CUevent event) { return CUresult(Destroy(event)); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return CUresult(cudaEventRecord(event, stream)); }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return CUresult(cudaStreamSynchronize(nullptr)); }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUresult(cudaStreamSynchronize(stream)); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return CUresult(cudaStreamCreate(stream)); }
CUresult cuStreamDestroy(CUstream stream) { return CUresult(Destroy(stream)); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return Guarded<CUresult>([&] {
    if (!IsCreated(stream) || stream->capture) throw Fault("this stream cannot be captured");
    stream->capture = std::make_unique<CUgraph_st>(CurrentDevice());
    open_captures += stream->is_strict = mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return Guarded<CUresult>([&] {
    if (!IsCapturing(stream)) throw Fault("this stream is not being captured");
    *graph = stream->capture.release();
    open_captures -= stream->is_strict;
  });
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return Answer<CUresult>(executable, new CUgraphExec_st{*graph});
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return Guarded<CUresult>([&] {
    RequireDevice(executable->device, "this graph");
    for (const auto& step : executable->steps) Submit(stream, step);
  });
}
CUresult cuGraphDestroy(CUgraph graph) { return CUresult(Destroy(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return CUresult(Destroy(executable)); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return cudaError_t(cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return cudaError_t(cuStreamEndCapture(stream, graph));
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaError_t(cuGraphInstantiateWithFlags(executable, graph, flags));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return cudaError_t(cuGraphLaunch(executable, stream));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return Destroy(executable); }

// ---- Linked to by TVM, and not emulated ----

cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}
CUresult cuMemsetD32(CUdeviceptr, unsigned, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuModuleGetGlobal(CUdeviceptr*, size_t*, CUmodule, const char*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
}
#pragma GCC visibility pop
