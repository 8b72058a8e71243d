// The Python module: hands out the kernels that other files registered with SV_EXPORT.
#include <pybind11/pybind11.h>

#include <cstring>
#include <string>
#include <vector>

#include "common/registry.h"

namespace py = pybind11;

namespace sv {
namespace {

struct Kernel {
  const char* target;
  const char* name;
  const char* signature;
  Thunk thunk;
};

std::vector<Kernel>& registry() {
  static std::vector<Kernel> kernels;
  return kernels;
}

thread_local Context current{1, 0, nullptr};

bool runs_here(const std::string& target) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (target == "avx2") return avx2;
  if (target == "avx512")
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
#endif
  return true;
}

int64_t call(const Kernel& kernel, Context context, const py::tuple& args) {
  constexpr size_t kMaxArgs = 64;
  const size_t count = std::strlen(kernel.signature);
  if (args.size() != count || count > kMaxArgs)
    throw py::type_error(std::string(kernel.name) + " takes " + std::to_string(count) +
                         " arguments, got " + std::to_string(args.size()));
  Word words[kMaxArgs];
  for (size_t i = 0; i < count; ++i) {
    PyObject* arg = PyTuple_GET_ITEM(args.ptr(), i);
    if (kernel.signature[i] == 'r') words[i].real = PyFloat_AsDouble(arg);
    else words[i].integer = PyLong_AsLongLong(arg);
    if (PyErr_Occurred()) throw py::error_already_set();
  }
  current = context;
  py::gil_scoped_release release;
  return kernel.thunk(words);
}

}  // namespace

const Context& context() { return current; }

bool add_kernel(const char* target, const char* name, const char* signature, Thunk thunk) {
  registry().push_back({target, name, signature, thunk});
  return true;
}

}  // namespace sv

PYBIND11_MODULE(_C, module) {
  // {target: {name: function(threads, device, stream, arguments)}}, for targets this CPU runs.
  py::dict targets;
  for (const sv::Kernel& kernel : sv::registry()) {
    if (!sv::runs_here(kernel.target)) continue;
    if (!targets.contains(kernel.target)) targets[kernel.target] = py::dict();
    targets[kernel.target][kernel.name] =
        py::cpp_function([kernel](int threads, int device, uintptr_t stream, py::tuple args) {
          return sv::call(kernel, {threads, device, reinterpret_cast<void*>(stream)}, args);
        });
  }
  module.attr("targets") = targets;
  module.attr("compiler") = __VERSION__;
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
}
