// Usage: run_kernel LIBRARY FUNCTION
// Calls one kernel of a TVM 0.19 library without TVM's runtime, so that it can run under qemu-user.
// Standard input holds a count and then each tensor; the last is the result, and goes to standard output.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/runtime/c_backend_api.h>

static void* take(size_t size) {
  void* data = aligned_alloc(64, size + 64 - size % 64);
  if (fread(data, 1, size, stdin) != size) exit(2);
  return data;
}

static int launch(FTVMParallelLambda task, void* closure, int count) {
  TVMParallelGroupEnv threads = {NULL, 3};
  for (int id = 0; id < threads.num_task; ++id) {
    if (task(id, &threads, closure)) return -1;
  }
  return 0;
}

void TVMAPISetLastError(const char* message) { fputs(message, stderr); }

static void* borrow(int device, int id, uint64_t size, int code, int bits) {
  return aligned_alloc(64, size + 64 - size % 64);
}

static int give_back(int device, int id, void* data) {
  free(data);
  return 0;
}

static void provide(void* library, const char* name, void* function) {
  void** slot = dlsym(library, name);
  if (slot) *slot = function;
}

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  provide(library, "__TVMBackendParallelLaunch", launch);
  provide(library, "__TVMBackendAllocWorkspace", borrow);
  provide(library, "__TVMBackendFreeWorkspace", give_back);
  provide(library, "__TVMAPISetLastError", perror);

  int count = *(int64_t*)take(8), codes[count], result_code;
  TVMValue arguments[count], result;
  DLTensor tensors[count];
  int64_t* header = NULL;  // type code, bits, rank, bytes
  for (int i = 0; i < count; ++i) {
    header = take(32);
    tensors[i] = (DLTensor){.device = {kDLCPU, 0}, .ndim = header[2], .dtype = {header[0], header[1], 1}};
    tensors[i].shape = take(8 * header[2]);
    tensors[i].data = take(header[3]);
    arguments[i].v_handle = &tensors[i];
    codes[i] = kTVMDLTensorHandle;
  }
  TVMBackendPackedCFunc kernel = dlsym(library, argv[2]);
  if (kernel(arguments, codes, count, &result, &result_code, NULL)) return 1;
  fwrite(tensors[count - 1].data, 1, header[3], stdout);
  return 0;
}
