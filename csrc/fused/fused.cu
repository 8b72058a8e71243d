// Runs a whole network of per-sample vectors, with its derivatives, from its steps (fused/steps.h).
// Sums run in a fixed order, so reruns agree bit for bit.
#include "common/team_cuda.cuh"
#include "fused/gpu/run.h"

namespace sv::SV_TARGET::fused_gpu {
namespace {

struct OnGpu {
  template <class Body>
  static void launch(const Body& body, int64_t teams, size_t scratch_bytes) {
    launch_cuda<kThreads>(body, teams, scratch_bytes);
  }
};

SV_EXPORT("fused_f32", run<float, OnGpu>);
SV_EXPORT("fused_f64", run<double, OnGpu>);

}  // namespace
}  // namespace sv::SV_TARGET::fused_gpu
