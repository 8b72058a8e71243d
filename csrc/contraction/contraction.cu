// The contraction on CUDA. Team sizes are reasoned, not tuned: no GPU has timed them.
#include "contraction/contraction.h"

#include "common/team_cuda.cuh"

namespace sv::SV_TARGET {
namespace {

template <class T>
void contract(const Contraction<T>& job, int64_t slices) {
  using Body = ContractionBody<T, 8>;
  const Body body{job, slices};
  launch_cuda<Body::kLanes>(body, body.items(), Body::kScratchBytes);
}

SV_EXPORT("contraction_f32", contraction_entry<float, contract<float>>);
SV_EXPORT("contraction_f64", contraction_entry<double, contract<double>>);

}  // namespace
}  // namespace sv::SV_TARGET
