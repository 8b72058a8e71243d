// Stands in for the CUDA runtime, so that the real launchers link and run with no GPU. Each launch
// goes to a function that Python has set. There is one device, and it has no streams.
#include <cuda_runtime_api.h>

#include <map>

namespace {

constexpr int kNotOptedIn = -1;

struct Kernel {
  const char* name = nullptr;
  int opted_in = kNotOptedIn;
};

// `Launch` in cuda_runtime.py mirrors this.
struct Launch {
  const char* name;
  dim3 grid, block;
  size_t shared_bytes;
  int opted_in;
  void** arguments;
};

// Kernels register from other files' constructors, which may run before this file's.
std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> by_host_function;
  return by_host_function;
}

bool (*run_launch)(const Launch*) = nullptr;
thread_local Launch pushed;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace

extern "C" {

void set_launch_handler(bool (*handler)(const Launch*)) { run_launch = handler; }

// What nvcc's generated host code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, ...) {}
char __cudaInitModule(void**) { return 0; }

void __cudaRegisterFunction(void**, const char* host_function, char* name, ...) {
  kernels()[host_function].name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void*) {
  pushed = {nullptr, grid, block, shared_bytes, kNotOptedIn, nullptr};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = nullptr;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// What the launchers call.

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const Kernel& kernel = kernels().at(function);
  const Launch launch{kernel.name, grid, block, shared_bytes, kernel.opted_in, arguments};
  return run_launch(&launch) ? cudaSuccess : fail(cudaErrorLaunchFailure);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
    kernels().at(function).opted_in = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  *attributes = {};
  return kernels().count(function) ? cudaSuccess : fail(cudaErrorInvalidDeviceFunction);
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "the emulated launch failed" : "invalid argument";
}

}  // extern "C"
