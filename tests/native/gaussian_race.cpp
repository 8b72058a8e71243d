// Runs the Gaussian kernel bodies as CUDA does, with real threads for lanes, and compares every
// result with that of the CPU's vectorised tile, which the Python tests hold to the twin.
#include "gaussian/entry.h"
#include "gaussian/vector_tile.h"
#include "common/team_cpu.h"
#include "team_threads.h"

using namespace sv::baseline;
using namespace sv::baseline::gaussian;

namespace {

using Values = std::vector<double>;

struct Vectorised {
  using Tile = VectorTile;

  template <class Body>
  static void tiles(const Body& body, const Problem& problem) {
    parallel_ranges(sv::ceil_div(problem.batch, Tile::samples), 1,
                    scratch_bytes<Tile>(problem.n, problem.r),
                    [&](int64_t item, int64_t end, void* scratch) {
                      for (; item < end; ++item) body(SoloTeam{}, item, scratch);
                    });
  }

  template <class Body>
  static void once(const Body& body) { body(SoloTeam{}, 0, nullptr); }
};

template <int Lanes>
struct Threads {
  using Tile = ScalarTile;

  template <class Body>
  static void tiles(const Body& body, const Problem& problem) {
    launch_threads(body, problem.batch, scratch_bytes<Tile>(problem.n, problem.r), Lanes);
  }

  template <class Body>
  static void once(const Body& body) { launch_threads(body, 1, 0, Lanes); }
};

// Sample 0 is fully observed, 1 partly and 2 not at all.
constexpr int kBatch = 3;

Values positive_definite(int n) {
  Values matrix = random_values<double>(kBatch * n * n);
  for (int b = 0; b < kBatch; ++b)
    for (int i = 0; i < n; ++i) {
      double* sample = matrix.data() + b * n * n;
      for (int j = 0; j < i; ++j) sample[i * n + j] = sample[j * n + i];
      sample[i * n + i] = n + 1;
    }
  return matrix;
}

struct Case {
  int n, r, group_size;
  bool given;  // one covariance, and not the three terms
  Values mean = random_values<double>(kBatch * n), target = random_values<double>(kBatch * n);
  Values first = positive_definite(n), second = positive_definite(n), k = {0.5, 1.5, 2.5};
  Values factor = random_values<double>(kBatch * n * r);

  // Every output of every op, end to end.
  template <class Launcher>
  Values run() {
    for (int i = 0; i < n; ++i) target[n + i / 3 * 3] = target[2 * n + i] = kNaN;
    const auto call = [&](auto kernel, auto... rest) {
      const auto term = [&](Values& values) { return given ? nullptr : values.data(); };
      constexpr bool wide = true;
      kernel(kBatch, n, r, given, mean.data(), n, wide, target.data(), n, wide,
             given ? first.data() : nullptr, n * n, wide, term(k), 1, wide, term(first), n * n, wide,
             term(k), 1, wide, term(second), n * n, wide, term(factor), n * r, wide, rest...);
    };
    const int room = kBatch * n * (n + r);
    Values results((2 * (kCmaeMean + 1) + 8) * room);
    const auto slot = [&](int index) { return results.data() + index * room; };
    for (int op = 0; op <= kCmaeMean; ++op)
      call(forward<Launcher>, op, group_size, slot(2 * op), slot(2 * op + 1));
    const auto grad = [&](int index, bool wanted) {
      return wanted ? slot(2 * (kCmaeMean + 1) + index) : nullptr;
    };
    call(backward<Launcher>, k.data(), 1, true, grad(0, true), grad(1, true), grad(2, given),
         grad(3, !given), grad(4, !given), grad(5, !given), grad(6, !given), grad(7, !given));
    return results;
  }
};

void compare(const Values& got, const Values& want) {
  for (size_t i = 0; i < want.size(); ++i)
    if (!(std::isnan(got[i]) && std::isnan(want[i])))
      expect_close("gaussian", got[i], want[i], 1e-11 * (1 + std::abs(want[i])));
}

}  // namespace

int main() {
  for (Case problem : {Case{1, 1, 1, false}, Case{4, 0, 2, true}, Case{6, 7, 3, false},
                       Case{9, 2, 1, false}, Case{10, 0, 1, true}}) {
    const Values want = problem.run<Vectorised>();
    expect_close("log_prob of an unobserved sample", want[2], 0, 0);
    expect_close("a finite log_prob", std::isfinite(want[0] + want[1]), 1, 0);
    compare(problem.run<Threads<4>>(), want);
    if (problem.n == 6) compare(problem.run<Threads<16>>(), want);
  }
}
