// The Gaussian kernels on CPU: a thread takes two SIMD registers of samples at a time.
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "gaussian/entry.h"
#include "gaussian/vector_tile.h"
#include "common/team_cpu.h"

namespace sv::SV_TARGET::gaussian {

// From 32 MB up, glibc maps fresh memory for every tensor, and faulting that in 4 KB at a time
// takes as long as computing the result. Smaller blocks are reused, and gain nothing.
static void ask_for_huge_pages([[maybe_unused]] const Array& result,
                               [[maybe_unused]] int64_t batch) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20, kAlwaysFresh = 32 << 20;
  const int64_t bytes = batch * result.stride * (result.wide ? 8 : 4);
  const int64_t start = reinterpret_cast<intptr_t>(result.data), first = round_up(start, kPage);
  if (result && bytes >= kAlwaysFresh)
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

static const Array& largest_result(const Forward<VectorTile>& body) {
  return body.op == kCondition ? body.second : body.out;
}
static const Array& largest_result(const Backward<VectorTile>& body) {
  return body.grads.factor ? body.grads.factor : body.grads.covariance;
}

struct Launcher {
  using Tile = VectorTile;

  template <class Body>
  static void tiles(const Body& body, const Problem& problem) {
    const int64_t n = problem.n;
    ask_for_huge_pages(largest_result(body), problem.batch);
    launch_cpu(body, ceil_div(problem.batch, Tile::samples), scratch_bytes<Tile>(n, problem.r),
               2 * n * n * (n + problem.r + 16) + 600);
  }

  template <class Body>
  static void once(const Body& body) { body(SoloTeam{}, 0, nullptr); }
};

SV_EXPORT("gaussian_forward", forward<Launcher>);
SV_EXPORT("gaussian_backward", backward<Launcher>);

}  // namespace sv::SV_TARGET::gaussian
