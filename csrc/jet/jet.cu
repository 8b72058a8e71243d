// The jet activation on CUDA. Team sizes are reasoned, not tuned: no GPU has timed them.
#include "jet/jet.h"

#include "common/team_cuda.cuh"

namespace sv::SV_TARGET {
namespace {

template <class T>
void activate(JetBody<T> job) {
  with_widest_loads(job, [](auto body) {
    body.rows = 8;
    body.columns = 1024;
    launch_cuda<256>(body, body.items(), 0);
  });
}

// Throws if the driver is too old for this runtime, or the build holds no code for this GPU. It
// answers for all the CUDA kernels, which are built alike.
void probe() {
  cudaFuncAttributes attributes;
  check_cuda(cudaSetDevice(context().device));
  check_cuda(cudaFuncGetAttributes(&attributes, team_kernel<256, JetBody<float>>));
}

SV_EXPORT("probe", probe);
SV_EXPORT("jet_activation_f32", jet_entry<float, activate<float>>);
SV_EXPORT("jet_activation_f64", jet_entry<double, activate<double>>);

}  // namespace
}  // namespace sv::SV_TARGET
