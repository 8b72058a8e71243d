// The contraction of cotangents with products of tangents, into packed Hessians:
//
//   out[b, i, (a, c)] = sum_u cot[b, i, u] weight[b, u] (l[b, a, u] r[b, c, u] + a <-> c) / 2
//
// for a <= c, row by row. Here are its arguments, and the body that CUDA runs.
#pragma once

#include "strided.h"

namespace sv::SV_TARGET {

template <class T>
struct Contraction {
  Strided<T> cotangents, weight, left, right;  // no `right` means `left` again
  T* out;
  int64_t batch, n, m, units;

  SV_HD int64_t pairs() const { return m * (m + 1) / 2; }
  SV_HD int64_t pair(int64_t a, int64_t c) const { return a * (2 * m - a - 1) / 2 + c; }
};

// `Run` takes the arguments and a count of slices of the units. `out` is (slices, B, n, P).
template <class T, void (*Run)(const Contraction<T>&, int64_t)>
void contraction_entry(SV_STRIDED_PARAMETERS(cotangents), SV_STRIDED_PARAMETERS(weight),
                       SV_STRIDED_PARAMETERS(left), SV_STRIDED_PARAMETERS(right), T* out,
                       int64_t batch, int64_t n, int64_t m, int64_t units, int64_t slices) {
  Run({SV_STRIDED(cotangents), SV_STRIDED(weight), SV_STRIDED(left), SV_STRIDED(right), out, batch,
       n, m, units},
      slices);
}

// A team of Side x Side lanes owns that square of pairs, for kOutputs outputs of one sample over
// one slice of the units. It stages kUnits units in scratch; each lane makes its own pair's
// products in a register. Squares below the diagonal have nothing to do.
template <class T, int Side>
struct ContractionBody {
  static constexpr int kLanes = Side * Side, kOutputs = 16, kUnits = 32;
  static constexpr int kPitch = kUnits + 1;  // odd, so that rows fall in different banks
  static constexpr size_t kScratchBytes = (kOutputs * kUnits + 4 * Side * kPitch) * sizeof(T);
  Contraction<T> job;
  int64_t slices;

  SV_HD int64_t items() const {
    const int64_t squares = ceil_div(job.m, Side);
    return slices * job.batch * ceil_div(job.n, kOutputs) * squares * squares;
  }

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void* scratch) const {
    const int64_t squares = ceil_div(job.m, Side), groups = ceil_div(job.n, kOutputs);
    const int64_t c0 = item % squares * Side, a0 = item / squares % squares * Side;
    if (c0 < a0) return;
    item /= squares * squares;
    const int64_t i0 = item % groups * kOutputs, b = item / groups % job.batch;
    const int64_t slice = item / groups / job.batch;
    const int64_t length = round_up(ceil_div(job.units, slices), kUnits);
    const int64_t end = smaller(job.units, (slice + 1) * length);
    const bool two_sided = job.right.data;

    struct alignas(16) Row { T values[kUnits]; };
    Row* scaled = static_cast<Row*>(scratch);
    T* tangents = reinterpret_cast<T*>(scaled + kOutputs);  // left at a, at c; right at a, at c
    const int a = team.lane / Side, c = team.lane % Side;
    const T *left_a = tangents + a * kPitch, *left_c = tangents + (Side + c) * kPitch;
    const T *right_a = left_a + 2 * Side * kPitch, *right_c = left_c + 2 * Side * kPitch;
    T sums[kOutputs] = {};
    for (int64_t u0 = slice * length; u0 < end; u0 += kUnits) {
      for (int e = team.lane; e < kOutputs * kUnits; e += kLanes) {
        const int64_t i = i0 + e / kUnits, u = u0 + e % kUnits;
        T value = 0;
        if (i < job.n && u < end)
          value = *job.cotangents.at(b, i, u) * (job.weight.data ? *job.weight.at(b, 0, u) : 1);
        scaled[e / kUnits].values[e % kUnits] = value;
      }
      for (int e = team.lane; e < (two_sided ? 4 : 2) * Side * kUnits; e += kLanes) {
        const int r = e / kUnits;
        const int64_t row = (r / Side % 2 ? c0 : a0) + r % Side, u = u0 + e % kUnits;
        T value = 0;
        if (row < job.m && u < end)
          value = r < 2 * Side ? *job.left.at(b, row, u) : *job.right.at(b, row, u);
        tangents[r * kPitch + e % kUnits] = value;
      }
      team.sync();
      T products[kUnits];
      SV_UNROLL
      for (int u = 0; u < kUnits; ++u)
        products[u] = two_sided ? (left_a[u] * right_c[u] + left_c[u] * right_a[u]) / 2
                                : left_a[u] * left_c[u];
      SV_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        T sum = 0;
        SV_UNROLL
        for (int u = 0; u < kUnits; ++u) sum += scaled[i].values[u] * products[u];
        sums[i] += sum;
      }
      team.sync();
    }
    if (a0 + a > c0 + c || c0 + c >= job.m) return;
    T* out = job.out + ((slice * job.batch + b) * job.n + i0) * job.pairs();
    SV_UNROLL
    for (int i = 0; i < kOutputs; ++i)
      if (i0 + i < job.n) out[i * job.pairs() + job.pair(a0 + a, c0 + c)] = sums[i];
  }
};

}  // namespace sv::SV_TARGET
