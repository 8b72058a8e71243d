// The Gaussian kernels on CUDA: part of a warp takes one sample, with a lane for each row of Σ.
#include "gaussian/entry.h"
#include "common/team_cuda.cuh"

namespace sv::SV_TARGET::gaussian {

struct Launcher {
  using Tile = ScalarTile;

  template <class Body>
  static void tiles(const Body& body, const Problem& problem) {
    const size_t bytes = scratch_bytes<Tile>(problem.n, problem.r);
    if (problem.n <= 4) launch_cuda<4>(body, problem.batch, bytes);
    else if (problem.n <= 16) launch_cuda<16>(body, problem.batch, bytes);
    else launch_cuda<32>(body, problem.batch, bytes);
  }

  template <class Body>
  static void once(const Body& body) { launch_cuda<256>(body, 1, 0); }
};

SV_EXPORT("gaussian_forward", forward<Launcher>);
SV_EXPORT("gaussian_backward", backward<Launcher>);

}  // namespace sv::SV_TARGET::gaussian
