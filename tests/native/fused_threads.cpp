// Runs the CUDA bodies of the fused executor on real threads, for ThreadSanitizer and
// AddressSanitizer. It reads a call from standard input and writes the results to standard output,
// as test_fused_threads.py packs and reads them.
#define SV_SCALAR
#include "fused/gpu/run.h"
#include "team_threads.h"

namespace sv::SV_TARGET::fused_gpu {
namespace {

struct OnThreads {
  template <class Body>
  static void launch(const Body& body, int64_t teams, size_t scratch_bytes) {
    launch_threads(body, teams, scratch_bytes, kThreads);
  }
};

template <class T>
std::vector<T> read(Index count) {
  std::vector<T> values(count);
  if (count && Index(std::fread(values.data(), sizeof(T), count, stdin)) != count) std::exit(2);
  return values;
}

Index read_number() { return read<Index>(1)[0]; }

template <class T>
void serve() {
  const Index batch = read_number(), samples = read_number(), multiprocessors = read_number();
  const Index workspace_bytes = read_number(), shared_bytes = read_number();
  const auto words = read<Index>(read_number());
  const auto* list = reinterpret_cast<const StepList*>(words.data());
  std::vector<std::vector<T>> values(read_number());
  std::vector<Strided> tensors;
  for (auto& each : values) {
    each = read<T>(read_number());
    tensors.push_back({each.empty() ? nullptr : each.data(), read_number(), read_number()});
  }
  const Index rows = batch * list->outputs, entries = rows * list->outputs;
  std::vector<double> jacobian(entries, NAN), hessian(entries, NAN), trace(rows, NAN);
  std::vector<T> output(rows, NAN);
  std::vector<char> workspace(workspace_bytes, -1);
  run<T, OnThreads>(list, reinterpret_cast<const char*>(list), tensors.data(), tensors.size() - 2,
                    batch, samples, multiprocessors, workspace_bytes ? workspace.data() : nullptr,
                    workspace_bytes + shared_bytes, jacobian.data(), hessian.data(), trace.data(),
                    output.data());
  for (const auto& result : {jacobian, hessian, trace, {output.begin(), output.end()}}) {
    std::fwrite(result.data(), sizeof(double), result.size(), stdout);
  }
}

}  // namespace
}  // namespace sv::SV_TARGET::fused_gpu

int main() {
  using namespace sv::SV_TARGET::fused_gpu;
  if (read_number() == sizeof(float)) serve<float>();
  else serve<double>();
}
