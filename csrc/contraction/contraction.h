// The contraction of cotangents with products of tangents, into packed Hessians:
//
//   out[b, i, (a, c)] = sum_u cot[b, i, u] weight[b, u] (l[b, a, u] r[b, c, u] + a <-> c) / 2
//
// for a <= c, row by row. Here are its arguments, and the body that CUDA runs.
#pragma once

#include "common/packet.h"
#include "common/strided.h"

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
  static constexpr int kWide = Packet<T>::kSize, kPackets = kUnits / kWide;
  struct Row {
    Packet<T> packets[kPackets + 1];  // one to spare, so that rows fall in different banks
    SV_HD T& operator[](int u) { return packets[u / kWide].values[u % kWide]; }
  };
  static constexpr size_t kScratchBytes = (kOutputs + 4 * Side) * sizeof(Row);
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

    Row* scaled = static_cast<Row*>(scratch);
    Row *left = scaled + kOutputs, *right = left + 2 * Side;  // each at a, then at c
    const int a = team.lane / Side, c = team.lane % Side;
    T sums[kOutputs] = {};
    for (int64_t u0 = slice * length; u0 < end; u0 += kUnits) {
      for (int e = team.lane; e < kOutputs * kUnits; e += kLanes) {
        const int64_t i = i0 + e / kUnits, u = u0 + e % kUnits;
        T value = 0;
        if (i < job.n && u < end)
          value = *job.cotangents.at(b, i, u) * (job.weight.data ? *job.weight.at(b, 0, u) : 1);
        scaled[e / kUnits][e % kUnits] = value;
      }
      for (int e = team.lane; e < (two_sided ? 4 : 2) * Side * kUnits; e += kLanes) {
        const int r = e / kUnits;
        const int64_t row = (r / Side % 2 ? c0 : a0) + r % Side, u = u0 + e % kUnits;
        T value = 0;
        if (row < job.m && u < end)
          value = r < 2 * Side ? *job.left.at(b, row, u) : *job.right.at(b, row, u);
        left[r][e % kUnits] = value;
      }
      team.sync();
      T parts[kOutputs] = {};
      for (int p = 0; p < kPackets; ++p) {
        const Packet<T> x = left[a].packets[p], y = left[Side + c].packets[p];
        const Packet<T> products =
            two_sided ? (x * right[Side + c].packets[p] + y * right[a].packets[p]) * Packet<T>(0.5)
                      : x * y;
        SV_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          const Packet<T> factors = scaled[i].packets[p];
          for (int k = 0; k < kWide; ++k) parts[i] += factors.values[k] * products.values[k];
        }
      }
      SV_UNROLL
      for (int i = 0; i < kOutputs; ++i) sums[i] += parts[i];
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
