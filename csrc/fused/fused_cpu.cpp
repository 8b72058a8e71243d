// Runs a whole network of per-sample vectors, with its derivatives, from its steps (fused/steps.h).
//
// Each thread takes tiles of samples through every step in its own scratch memory, which stays in
// cache, and writes those samples' Grams. When there are too few tiles for that, the threads take
// each tile together and share its rows. Sums run in a fixed order, so reruns agree bit for bit.
#include "fused/cpu/contract.h"
#include "fused/cpu/gram.h"
#include "fused/cpu/matmul.h"
#include "fused/cpu/rows.h"
#include "fused/gpu/layout.h"

#include <stdexcept>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sv::SV_TARGET::fused {

// Saturated units make subnormal derivatives, which slow x86 arithmetic many times over.
class FlushSubnormals {
#ifdef __SSE2__
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved_ = __builtin_ia32_stmxcsr();

 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushInputsAndResults); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }
#endif
};

// Faulting in a large result by small pages can take longer than computing it. Only a hint.
inline void prefer_huge_pages([[maybe_unused]] double* data, [[maybe_unused]] Index count) {
#ifdef MADV_HUGEPAGE
  constexpr intptr_t kPage = 2 << 20;
  const intptr_t begin = round_up(reinterpret_cast<intptr_t>(data), kPage);
  const intptr_t end = reinterpret_cast<intptr_t>(data + count) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
void list_pairs(const Tile<T>& tile) {
  if (!tile.layout.pair_count) return;
  const Index m = tile.list.inputs, samples = tile.layout.samples, end = (1 + m) * samples;
  Index count = 0, lane = end;
  for (Index left = samples; left < end; left += samples) {
    for (Index right = left; right < end; right += kWidth<T>) {
      const Index length = smaller(kWidth<T>, end - right);
      tile.pairs()[count++] = {int32_t(left), int32_t(right), int32_t(lane), int16_t(length),
                               left == right};
      lane += length;
    }
  }
  while (count % kPairsAtOnce) tile.pairs()[count++] = {};
}

template <class T>
void make_coefficients(const Tile<T>& tile, Index which) {
  const Coefficients& spec = tile.list.coefficients()[which];
  T *scales = tile.scales(which), *shifts = scales + spec.size;
  for (Index u = 0; u < spec.size; ++u) {
    const Affine<T> made = affine<T, double>(spec, tile.tensors, u);
    scales[u] = made.scale;
    shifts[u] = made.shift;
  }
}

template <class T>
void run_step(const Tile<T>& tile, const Step& step) {
  switch (step.op) {
    case Op::kSeed: return seed(tile, step);
    case Op::kIdentity: return identity(tile, step);
    case Op::kLinear:
    case Op::kTranspose: return matmul(tile, step);
    case Op::kScale: return scale(tile, step);
    case Op::kAdd: return add(tile, step);
    case Op::kActivate: return activate(tile, step);
    case Op::kMultiply: return multiply(tile, step);
    case Op::kWeigh: return weigh(tile, step);
    case Op::kSum: return sum(tile, step);
    case Op::kMax: return maximum(tile, step);
    case Op::kRoute: return route(tile, step);
    case Op::kContract: return contract(tile, step);
    case Op::kJacobian: return jacobian(tile, step);
    case Op::kFinish: return finish(tile, step);
  }
}

template <class T>
void run_tile(const Tile<T>& tile) {
  if (tile.list.hessian == Hessian::kContracted) {
    const Range range = tile.share(tile.list.outputs, 1);
    const Rows<T> hessian = tile.result();
    __builtin_memset(hessian[range.begin], 0, (range.end - range.begin) * hessian.stride * sizeof(T));
  }
  for (Index i = 0; i < tile.list.step_count; ++i) {
    run_step(tile, tile.list.steps()[i]);
    wait_for_team(tile);
  }
}

// The workspace holds what the call shares, then each thread's spare memory, then the tiles.
template <class T>
Index workspace_bytes(const StepList* list, Index samples, Index threads, bool together) {
  const Layout<T> layout(*list, samples);
  const Index tiles = together ? 1 : threads;
  return (layout.shared + threads * layout.spare + tiles * layout.tile) * sizeof(T) + kVectorBytes;
}

// Takes the samples from `begin` to `end`. `tensors` starts with x and the scale, whose data may be
// null.
template <class T>
void run(const StepList* list, const Strided* tensors, Index begin, Index end, Index samples,
         Index threads, bool together, intptr_t workspace, Index bytes, double* jacobian_gram,
         double* hessian_gram, double* trace, T* output) {
  if (samples > kWidth<T> || bytes < workspace_bytes<T>(list, samples, threads, together)) {
    throw std::invalid_argument("The schedule was made for another instruction set.");
  }
  const Call call{*list, tensors + 2, tensors[0], tensors[1], end, jacobian_gram, hessian_gram,
                  trace, output};
  const Layout<T> layout(*list, samples);
  T* shared = reinterpret_cast<T*>(round_up(workspace, kVectorBytes));
  T *spares = shared + layout.shared, *tiles = spares + threads * layout.spare;
  const Tile<T> lone{call, layout, shared, tiles, spares, 0, 1, begin};
  const Index entries = list->outputs * list->outputs;
  for (double* gram : {jacobian_gram, hessian_gram}) {
    prefer_huge_pages(gram + begin * entries, (end - begin) * entries);
  }
  list_pairs(lone);
  for (Index i = 0; i < list->coefficient_count; ++i) make_coefficients(lone, i);
  __builtin_memset(shared + layout.zeros, 0, (layout.shared - layout.zeros) * sizeof(T));

  Index claimed = begin;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    [[maybe_unused]] const FlushSubnormals guard;
    Tile<T> tile = lone;
    Index id = 0, count = 1;
#ifdef _OPENMP
    id = omp_get_thread_num(), count = omp_get_num_threads();
#endif
    tile.spare += id * layout.spare;
    if (together) {
      tile.part = id, tile.parts = count;
      for (; tile.first < end; tile.first += samples) run_tile(tile);
    } else {
      tile.memory += id * layout.tile;
      while ((tile.first = __atomic_fetch_add(&claimed, samples, __ATOMIC_RELAXED)) < end) {
        run_tile(tile);
      }
    }
  }
}

Index vector_bytes() { return kVectorBytes; }

SV_EXPORT("fused_vector_bytes", vector_bytes);
SV_EXPORT("fused_workspace_f32", workspace_bytes<float>);
SV_EXPORT("fused_workspace_f64", workspace_bytes<double>);
// Exported here so that a build with no CUDA can still plan for a GPU.
SV_EXPORT("fused_resident_bytes", fused_gpu::resident_bytes);
SV_EXPORT("fused_stepwise_bytes", fused_gpu::stepwise_bytes);
SV_EXPORT("fused_f32", run<float>);
SV_EXPORT("fused_f64", run<double>);

}  // namespace sv::SV_TARGET::fused
