// The contraction on the CPU: a matrix product whose second factor is made in registers.
//
// Vectors run along the units. A thread packs a chunk of the units whose weight is not 0, then
// takes a few outputs at a time (their cotangents stay in L1) past all of its pairs (the tangents
// stream from L2). Each product t_a t_c costs one multiply and feeds up to kMostOutputs sums;
// with many inputs, most of those multiplies are folded into the cotangents.
#include "contraction/contraction.h"

#include <array>

#include "common/simd.h"
#include "common/team_cpu.h"

namespace sv::SV_TARGET {
namespace {

// A tile is some outputs by 4 or 2 pairs: as many sums as leave registers for the products.
constexpr int kMostOutputs = kVectorRegisters == 32 ? 12 : 6;
constexpr int tile_pairs(int outputs, int width) {
  return width >= 4 && 4 * outputs <= kVectorRegisters - 8 ? 4 : 2;
}

template <class T>
constexpr int kChunk = 2048 / sizeof(T);  // kMostOutputs rows of it fit a 32 KB L1
template <class T>
constexpr int kPitch = kChunk<T> + 64 / sizeof(T);  // room for the vector that packing overshoots

// AVX2 cannot compress a vector. For each mask, here is the order of 32-bit words that does.
template <class T>
constexpr auto kLiveFirst = [] {
  constexpr int kWords = sizeof(T) / 4;
  std::array<uint64_t, (1 << 8 / kWords)> orders{};
  for (unsigned mask = 0; mask < orders.size(); ++mask)
    for (int word = 7; word >= 0; --word)
      if (mask >> (word / kWords) & 1) orders[mask] = orders[mask] << 8 | word;
  return orders;
}();

// The units of one chunk: of `blocks` vectors' worth from unit `begin` on, those that count.
template <class T>
struct Chunk {
  static constexpr int W = kWidth<T>;
  static constexpr int kMostBlocks = 8 * kChunk<T> / W;
  int64_t begin, end;
  int blocks = 0, live = 0;
  uint16_t masks[kMostBlocks];
  uint16_t offsets[kChunk<T>];

  Chunk(const Strided<T>& weight, int64_t b, int64_t from, int64_t limit) : begin(from), end(from) {
    while (end < limit && live + W <= kChunk<T> && blocks < kMostBlocks) {
      const int count = int(smaller(W, limit - end));
      const unsigned mask = weight.data ? nonzero(weight.at(b, 0, end), weight.column, count)
                                        : (1u << count) - 1;
      masks[blocks++] = uint16_t(mask);
      live += __builtin_popcount(mask);
      end += count;
    }
  }

  static unsigned nonzero(const T* from, int64_t stride, int count) {
#ifdef __AVX512F__
    if (stride == 1) {
      const Vec<T> values = load_first(from, count), zero{};
      if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(values, zero, _CMP_NEQ_UQ);
      else return _mm512_cmp_pd_mask(values, zero, _CMP_NEQ_UQ);
    }
#elif defined(__AVX2__)
    if (stride == 1 && count == W) {
      const auto live = Vec<T>(load(from) != 0);
      if constexpr (sizeof(T) == 4) return _mm256_movemask_ps(live);
      else return _mm256_movemask_pd(live);
    }
#endif
    unsigned mask = 0;
    for (int i = 0; i < count; ++i) mask |= unsigned(from[i * stride] != 0) << i;
    return mask;
  }

  // Copies the live units of `rows` rows, each followed by zeros up to a whole vector.
  void pack(const Strided<T>& tensor, int64_t b, int64_t rows, T* to) {
    for (int64_t i = 0; i < rows; ++i, to += kPitch<T>) {
      const T* from = tensor.at(b, i, begin);
      if (tensor.column != 1 || !pack_adjacent(from, to)) {
        list_offsets();
        for (int u = 0; u < live; ++u) to[u] = from[offsets[u] * tensor.column];
      }
      store(to + live, Vec<T>{});
    }
  }

 private:
  bool listed = false;

  void list_offsets() {
    if (std::exchange(listed, true)) return;
    for (int block = 0, u = 0; block < blocks; ++block)
      for (unsigned mask = masks[block]; mask; mask &= mask - 1)
        offsets[u++] = uint16_t(block * W + __builtin_ctz(mask));
  }

  bool pack_adjacent(const T* from, T* to) const {
    if (live == end - begin) {
      int u = 0;
      for (; u + W <= live; u += W) store(to + u, load(from + u));
      if (u < live) store(to + u, load_first(from + u, live - u));
      return true;
    }
#ifdef __AVX512F__
    for (int block = 0; block < blocks; ++block, from += W) {
      const unsigned mask = masks[block];
      if constexpr (sizeof(T) == 4)
        store(to, _mm512_maskz_compress_ps(mask, _mm512_maskz_loadu_ps(mask, from)));
      else store(to, _mm512_maskz_compress_pd(mask, _mm512_maskz_loadu_pd(mask, from)));
      to += __builtin_popcount(mask);
    }
    return true;
#elif defined(__AVX2__)
    const int count = blocks, last = int(end - begin) - (count - 1) * W;
    for (int block = 0; block < count; ++block, from += W) {
      const unsigned mask = masks[block];
      const Vec<T> values = block + 1 < count ? load(from) : load_first(from, last);
      const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLiveFirst<T>[mask]));
      store(to, Vec<T>(_mm256_permutevar8x32_ps(__m256(values), order)));
      to += __builtin_popcount(mask);
    }
    return true;
#else
    return false;
#endif
  }
};

// A packed chunk, and the pairs [begin, end) that this thread owns; the first is (a, c).
template <class T>
struct Panel {
  const T* tangents;  // m rows of `left`; if two-sided, m rows of `right` follow
  int64_t m, pairs, a, c, begin, end;
  int live;
  bool overwrite;
};

// What multiplies a cotangent: both tangents, both sides' tangents, or just the second tangent
// because the first is in the cotangent already.
enum class Factor { kOneSided, kTwoSided, kSecond };

template <class T, int I, Factor kFactor>
__attribute__((noinline)) void contract_rows(const Panel<T> panel, const T* scaled, T* out) {
  constexpr int W = kWidth<T>, J = tile_pairs(I, W);
  const int64_t right = panel.m * kPitch<T>;
  const T* const last = panel.tangents + right;
  const T *a = panel.tangents + panel.a * kPitch<T>, *c = panel.tangents + panel.c * kPitch<T>;
  for (int64_t p = panel.begin; p < panel.end; p += J) {
    const T *first[J], *second[J];
    SV_UNROLL
    for (int j = 0; j < J; ++j) {
      first[j] = a, second[j] = c;
      if (p + j + 1 < panel.end && (c += kPitch<T>) == last) c = a += kPitch<T>;
    }
    Vec<T> sums[I * J] = {};
    int64_t u = 0;
    do {
      Vec<T> products[J];
      SV_UNROLL
      for (int j = 0; j < J; ++j) {
        const T *x = first[j] + u, *y = second[j] + u;
        if constexpr (kFactor == Factor::kSecond) keep_in_register(products[j] = load(y));
        else if constexpr (kFactor == Factor::kOneSided) products[j] = load(x) * load(y);
        else products[j] = load(x) * load(y + right) + load(y) * load(x + right);
      }
      SV_UNROLL
      for (int i = 0; i < I; ++i) {
        Vec<T> cotangent = load(scaled + i * kPitch<T> + u);
        keep_in_register(cotangent);
        SV_UNROLL
        for (int j = 0; j < J; ++j) sums[i * J + j] += cotangent * products[j];
      }
    } while ((u += W) < panel.live);

    T totals[round_up(I * J, W)];
    store_sums<T, I * J>(totals, sums);
    T* to = out + p;
    if (p + J <= panel.end) {
      SV_UNROLL
      for (int i = 0; i < I; ++i, to += panel.pairs) {
        Vec<T, J> total = load<T, J>(totals + i * J);
        if (!panel.overwrite) total += load<T, J>(to);
        store<T, J>(to, total);
      }
    } else {
      for (int i = 0; i < I; ++i, to += panel.pairs)
        for (int j = 0; j < panel.end - p; ++j)
          to[j] = totals[i * J + j] + (panel.overwrite ? 0 : to[j]);
    }
  }
}

// While a row of pairs (a, c) is long, it is cheaper to fold t_a into the cotangents once.
template <class T, int I>
void contract_one_sided(Panel<T> panel, const T* scaled, T* folded, T* out) {
  constexpr int kLongRow = 3 * kMostOutputs;
  while (panel.m - panel.a >= kLongRow && panel.begin < panel.end) {
    const T* first = panel.tangents + panel.a * kPitch<T>;
    for (int u = 0; u < panel.live; u += kWidth<T>) {
      const Vec<T> tangent = load(first + u);
      SV_UNROLL
      for (int i = 0; i < I; ++i)
        store(folded + i * kPitch<T> + u, load(scaled + i * kPitch<T> + u) * tangent);
    }
    Panel<T> row = panel;
    row.end = smaller(panel.end, panel.begin + panel.m - panel.c);
    contract_rows<T, I, Factor::kSecond>(row, folded, out);
    panel.begin = row.end, panel.c = ++panel.a;
  }
  contract_rows<T, I, Factor::kOneSided>(panel, scaled, out);
}

// Pairs [begin, end) of sample b, over units [from, limit). `out` is that sample's (n, P).
template <class T>
void contract_range(const Contraction<T>& job, int64_t b, int64_t from, int64_t limit,
                    int64_t begin, int64_t end, T* out, T* scratch) {
  const bool two_sided = job.right.data;
  T *folded = scratch, *weights = folded + kMostOutputs * kPitch<T>;
  T *scaled = weights + kPitch<T>, *tangents = scaled + job.n * kPitch<T>;
  int64_t a = 0;
  while (job.pair(a, job.m - 1) < begin) ++a;
  Panel<T> panel{tangents, job.m, job.pairs(), a, begin - job.pair(a, 0), begin, end, 0, true};
  while (from < limit) {
    Chunk<T> chunk(job.weight, b, from, limit);
    from = chunk.end;
    if (!(panel.live = chunk.live)) continue;
    chunk.pack(job.cotangents, b, job.n, scaled);
    chunk.pack(job.left, b, job.m, tangents);
    if (two_sided) chunk.pack(job.right, b, job.m, tangents + job.m * kPitch<T>);
    if (job.weight.data) chunk.pack(job.weight, b, 1, weights);
    if (job.weight.data || two_sided) {
      for (int u = 0; u < chunk.live; u += kWidth<T>) {
        const Vec<T> factor =
            (job.weight.data ? load(weights + u) : splat(T(1))) * T(two_sided ? 0.5 : 1);
        for (T* row = scaled + u; row < tangents; row += kPitch<T>) store(row, load(row) * factor);
      }
    }
    const int64_t groups = ceil_div(job.n, kMostOutputs);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t i = job.n * group / groups;
      with_constant<kMostOutputs>(job.n * (group + 1) / groups - i, [&](auto rows) {
        const T* own = scaled + i * kPitch<T>;
        T* to = out + i * panel.pairs;
        if (two_sided) contract_rows<T, rows(), Factor::kTwoSided>(panel, own, to);
        else contract_one_sided<T, rows()>(panel, own, folded, to);
      });
    }
    panel.overwrite = false;
  }
  if (panel.overwrite)
    for (int64_t i = 0; i < job.n; ++i)
      std::memset(out + i * panel.pairs + begin, 0, (end - begin) * sizeof(T));
}

// Threads share (slice, sample, 16 pairs) evenly, so any batch size keeps all of them busy.
template <class T>
void contract(const Contraction<T>& job, int64_t slices) {
  constexpr int64_t kGrain = 16;
  const int64_t grains = ceil_div(job.pairs(), kGrain), items = slices * job.batch * grains;
  const int64_t work = job.batch * job.units * (job.n * job.pairs() / 16 + job.n + job.m) / 4;
  const int64_t rows = kMostOutputs + 1 + job.n + job.m * (job.right.data ? 2 : 1);
  const int64_t length = round_up(ceil_div(job.units, slices), kWidth<T>);
  parallel_ranges(items, threads_for(items, work), rows * kPitch<T> * sizeof(T),
                  [&](int64_t begin, int64_t end, void* scratch) {
    for (int64_t part = begin / grains; part * grains < end; ++part) {
      const int64_t slice = part / job.batch, origin = part * grains;
      contract_range(job, part % job.batch, slice * length,
                     smaller(job.units, (slice + 1) * length), larger(begin - origin, 0) * kGrain,
                     smaller((end - origin) * kGrain, job.pairs()),
                     job.out + part * job.n * job.pairs(), static_cast<T*>(scratch));
    }
  });
}

SV_EXPORT("contraction_f32", contraction_entry<float, contract<float>>);
SV_EXPORT("contraction_f64", contraction_entry<double, contract<double>>);

}  // namespace
}  // namespace sv::SV_TARGET
