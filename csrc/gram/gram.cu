// The Gram kernels on CUDA. Team sizes are reasoned, not tuned: no GPU has timed them.
#include "gram/gram.h"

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

SV_EXPORT_GRAM(gram, gram_backward);

}  // namespace
}  // namespace sv::SV_TARGET
