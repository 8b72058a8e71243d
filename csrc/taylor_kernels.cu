// The CUDA launchers of the Gram, contraction and jet kernels. They share a file because each
// run of nvcc costs seconds. Team sizes are reasoned, not tuned: no GPU has timed them.
#include "contraction/contraction.h"
#include "gram/gram.h"
#include "jet/jet.h"
#include "common/team_cuda.cuh"

namespace sv::SV_TARGET {
namespace {

// Up to 10 rows, a warp has a lane for each 2 x 2 block with half its lanes to spare for loading.
template <class Body>
void launch_per_sample(const Body& body) {
  if (body.job.n <= 10) launch_cuda<32>(body, body.job.batch, body.scratch_bytes());
  else launch_cuda<256>(body, body.job.batch, body.scratch_bytes());
}

template <class T>
void gram(const Gram<T>& job) { launch_per_sample(GramBody<T>{job}); }

template <class T>
void gram_backward(const GramBackward<T>& job) { launch_per_sample(GramBackwardBody<T>{job}); }

template <class T>
void contract(const Contraction<T>& job, int64_t slices) {
  using Body = ContractionBody<T, 8>;
  const Body body{job, slices};
  launch_cuda<Body::kLanes>(body, body.items(), Body::kScratchBytes);
}

template <class T>
void activate(JetBody<T> job) {
  with_widest_loads(job, [](auto body) {
    body.rows = 8;
    body.columns = 1024;
    launch_cuda<256>(body, body.items(), 0);
  });
}

// Throws if the driver is too old for this runtime, or the build holds no code for this GPU.
void probe() {
  cudaFuncAttributes attributes;
  check_cuda(cudaSetDevice(context().device));
  check_cuda(cudaFuncGetAttributes(&attributes, team_kernel<256, JetBody<float>>));
}

SV_EXPORT("probe", probe);
SV_EXPORT_GRAM(gram, gram_backward);
SV_EXPORT("contraction_f32", contraction_entry<float, contract<float>>);
SV_EXPORT("contraction_f64", contraction_entry<double, contract<double>>);
SV_EXPORT("jet_activation_f32", jet_entry<float, activate<float>>);
SV_EXPORT("jet_activation_f64", jet_entry<double, activate<double>>);

}  // namespace
}  // namespace sv::SV_TARGET
