// The CPU launcher. It runs on torch's OpenMP threads, and on as many as torch would use.
#pragma once

#include <memory>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "common/team.h"

namespace sv::SV_TARGET {

struct SoloTeam {
  static constexpr int lane = 0;
  static constexpr int lanes = 1;
  SV_HD void sync() const {}
  template <class T>
  SV_HD T sum(T value) const { return value; }
};

// How many threads a job of `items` parts and `work` scalar multiply-adds in all is worth.
inline int threads_for(int64_t items, int64_t work) {
  constexpr int64_t kWorkPerThread = 16384;  // a few microseconds, the cost of waking one
  return int(larger(1, smaller(smaller(context().threads, items), work / kWorkPerThread)));
}

// Calls `run(begin, end, scratch)` once on each of `threads` threads, which share [0, items)
// evenly. Each has its own `scratch_bytes`, aligned to 64. `run` must not throw.
template <class Run>
void parallel_ranges(int64_t items, int threads, size_t scratch_bytes, const Run& run) {
  if (items <= 0) return;
  const size_t pitch = round_up(scratch_bytes, 64);
  const std::unique_ptr<char[]> memory(pitch ? new char[pitch * threads + 64] : nullptr);
  char* scratch = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(memory.get()), 64));
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    {
      const int64_t id = omp_get_thread_num(), count = omp_get_num_threads();
      run(items * id / count, items * (id + 1) / count, static_cast<void*>(scratch + id * pitch));
    }
    return;
  }
#endif
  run(int64_t(0), items, static_cast<void*>(scratch));
}

template <class Body>
void launch_cpu(const Body& body, int64_t items, size_t scratch_bytes, int64_t work_per_item) {
  parallel_ranges(items, threads_for(items, items * work_per_item), scratch_bytes,
                  [&](int64_t begin, int64_t end, void* scratch) {
                    for (int64_t item = begin; item < end; ++item) body(SoloTeam{}, item, scratch);
                  });
}

}  // namespace sv::SV_TARGET
