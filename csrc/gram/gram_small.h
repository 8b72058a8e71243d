// The CPU path for small contiguous samples: each vector lane is another sample, so no lane is
// wasted on a short row and none needs summing. Samples are transposed on the way in and out.
#pragma once

#include "gram/gram.h"
#include "common/simd.h"

namespace sv::SV_TARGET {

// P is the type of the result, and of the arithmetic.
template <class T, class P>
struct SmallGram {
  using Lanes = Vec<P>;
  static constexpr int kRun = sizeof(P) == 4 ? 24 : 128;  // products in one sum; bounds its error
  static constexpr int W = kWidth<P>, kTile = kVectorRegisters == 32 ? 4 : 3;
  const Gram<T>& job;

  // Past 1,100 values a sample, W of them leave L1 and the transposes stop paying.
  bool suits() const {
    const auto flat = [](const Strided<T>& x, int64_t length) {
      return !x.data || (x.column == 1 && x.row == length);
    };
    return job.batch >= W / 2 && job.n <= 32 && job.n * longest() <= 1100 && longest() <= 128 &&
           flat(job.terms[0].rows, job.terms[0].length) &&
           flat(job.terms[1].rows, job.terms[1].length) && flat(job.offset, job.n);
  }
  int64_t longest() const { return larger(job.terms[0].length, job.terms[1].length); }
  int64_t sums_size() const { return round_up(job.n * job.n, W); }
  size_t scratch_bytes() const { return (sums_size() + job.n * longest() + W) * sizeof(Lanes); }

  // Samples [b0, b0 + W). Past the end of the batch, the last one is repeated and not stored.
  void run(int64_t b0, void* scratch) const {
    const int64_t n = job.n, last = smaller(W, job.batch - b0) - 1;
    Lanes *sums = static_cast<Lanes*>(scratch), *packed = sums + sums_size();
    for (const GramTerm<T>& term : job.terms) {
      if (!term.length) continue;
      Lanes scale{};
      for (int s = 0; s < W; ++s) scale[s] = P(term.scale(b0 + smaller(s, last)));
      const T* from[W];
      for (int s = 0; s < W; ++s) from[s] = term.rows.at(b0 + smaller(s, last), 0);
      for (int64_t e = 0, size = n * term.length; e < size; e += W) {
        Lanes square[W];
        const int count = int(smaller(W, size - e));
        SV_UNROLL
        for (int s = 0; s < W; ++s) square[s] = load_as<P>(from[s] + e, count);
        transpose<P>(square);
        SV_UNROLL
        for (int s = 0; s < W; ++s) packed[e + s] = square[s];
      }
      const int64_t run = ceil_div(term.length, ceil_div(term.length, kRun));
      for (int64_t k = 0; k < term.length; k += run)
        add_run(sums, packed + k, term.length, smaller(run, term.length - k), scale,
                &term == job.terms && k == 0);
    }
    const Strided<T> offset = job.offset;
    P* out = static_cast<P*>(job.out) + b0 * n * n;
    for (int64_t e = 0; e < n * n; e += W) {
      Lanes square[W];
      const int count = int(smaller(W, n * n - e));
      SV_UNROLL
      for (int s = 0; s < W; ++s) square[s] = sums[e + s];
      transpose<P>(square);
      SV_UNROLL
      for (int s = 0; s < W; ++s) {
        if (s > last) break;
        if (offset.data) square[s] += load_as<P>(offset.at(b0 + s, 0) + e, count);
        store_first(out + s * n * n + e, square[s], count);
      }
    }
  }

 private:
  // Whole tiles first; the rows left over make one narrower strip and one narrower corner.
  void add_run(Lanes* sums, const Lanes* packed, int64_t length, int64_t count, Lanes scale,
               bool first) const {
    const int64_t n = job.n, whole = n / kTile * kTile;
    const auto tile = [&](auto rows, auto columns, auto diagonal, int64_t i0, int64_t j0) {
      constexpr int I = rows(), J = columns();
      Lanes dots[I][J] = {};
      const Lanes *x = packed + i0 * length, *y = packed + j0 * length;
      for (int64_t k = 0; k < count; ++k) {
        SV_UNROLL
        for (int i = 0; i < I; ++i) {
          SV_UNROLL
          for (int j = 0; j < J; ++j)
            if (!diagonal || j >= i)
              dots[i][j] += x[i * length + k] * (diagonal ? x : y)[j * length + k];
        }
      }
      Lanes *upper = sums + i0 * n + j0, *lower = sums + j0 * n + i0;
      SV_UNROLL
      for (int i = 0; i < I; ++i) {
        SV_UNROLL
        for (int j = 0; j < J; ++j)
          if (!diagonal || j >= i)
            upper[i * n + j] = lower[j * n + i] =
                scale * dots[i][j] + (first ? Lanes{} : upper[i * n + j]);
      }
    };
    constexpr std::integral_constant<int, kTile> full;
    for (int64_t i0 = 0; i0 < whole; i0 += kTile) {
      tile(full, full, std::true_type{}, i0, i0);
      for (int64_t j0 = i0 + kTile; j0 < whole; j0 += kTile)
        tile(full, full, std::false_type{}, i0, j0);
    }
    if (whole == n) return;
    with_constant<kTile - 1>(n - whole, [&](auto rest) {
      for (int64_t i0 = 0; i0 < whole; i0 += kTile) tile(full, rest, std::false_type{}, i0, whole);
      tile(rest, rest, std::true_type{}, whole, whole);
    });
  }
};

}  // namespace sv::SV_TARGET
