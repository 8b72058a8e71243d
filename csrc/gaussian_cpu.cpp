// The Gaussian kernels on CPU: a thread takes a SIMD register's worth of samples at a time.
#include "gaussian_entry.h"
#include "gaussian_vector_tile.h"
#include "team_cpu.h"

namespace sv::SV_TARGET::gaussian {

struct Launcher {
  using Tile = VectorTile;

  template <class Body>
  static void tiles(const Body& body, const Problem& problem) {
    const int64_t n = problem.n;
    launch_cpu(body, ceil_div(problem.batch, Tile::samples), scratch_bytes<Tile>(n, problem.r),
               n * n * (n + problem.r + 16) + 400);
  }

  template <class Body>
  static void once(const Body& body) { body(SoloTeam{}, 0, nullptr); }
};

SV_EXPORT("gaussian_forward", forward<Launcher>);
SV_EXPORT("gaussian_backward", backward<Launcher>);

}  // namespace sv::SV_TARGET::gaussian
