// The results of a tile: both Grams and the Hessian's trace, accumulated in float64.
#pragma once

#include "dense_tile.h"

namespace sv::SV_TARGET::dense {

// One vector of a row. Its first `single` elements count once, the rest up to `length` twice.
struct Span {
  Index offset, single, length;
};

// out[s][i][j] = the weighted dot product of rows i and j over spans(0), ..., spans(count - 1).
template <class T, class Spans>
void gram(const Tile<T>& tile, double* out, Rows<T> rows, Index count, Spans spans) {
  constexpr int kV = kWidth<T>, kWide = kWidth<double>, kSide = kVectorRegisters == 32 ? 4 : 2;
  const Index n = tile.plan.outputs, samples = tile.layout.samples, live = tile.live_samples();
  const Vec<double> zero{};
  Index turn = 0;
  for (Index i = 0; i < n; i += kSide) {
    for (Index j = 0; j <= i; j += kSide) {
      if (tile.parts > 1 && turn++ % tile.parts != tile.part) continue;
      double totals[kSide][kSide][kV];
      for (Index half = 0; half < kV; half += kWide) {
        const Bits<double> position = positions<double>() + half;
        Vec<double> sums[kSide][kSide] = {};
        for (Index k = 0; k < count; ++k) {
          const Span span = spans(k);
          const auto read = [&](Index row) {
            const Vec<double> wide = load_widened(rows[smaller(row, n - 1)] + span.offset + half, kWide);
            return position < span.length ? wide : zero;
          };
          const Vec<double> weight = position < span.single ? zero + 1 : zero + 2;
          Vec<double> right[kSide];
          SV_UNROLL
          for (int c = 0; c < kSide; ++c) right[c] = weight * read(j + c);
          SV_UNROLL
          for (int r = 0; r < kSide; ++r) {
            const Vec<double> left = read(i + r);
            SV_UNROLL
            for (int c = 0; c < kSide; ++c) sums[r][c] += left * right[c];
          }
        }
        SV_UNROLL
        for (int e = 0; e < kSide * kSide; ++e) {
          store(totals[e / kSide][e % kSide] + half, sums[e / kSide][e % kSide]);
        }
      }
      for (Index r = i; r < smaller(i + kSide, n); ++r) {
        for (Index c = j; c < smaller(j + kSide, r + 1); ++c) {
          double *total = totals[r - i][c - j], *to = out + tile.first * n * n;
          for (Index e = kV - 1; e >= samples; --e) total[e - samples] += total[e];
          for (Index s = 0; s < live; ++s, to += n * n) to[r * n + c] = to[c * n + r] = total[s];
        }
      }
    }
  }
}

template <class T>
void wait_for_team(const Tile<T>& tile) {
  if (tile.parts > 1) {
#pragma omp barrier
  }
}

template <class T>
void jacobian(const Tile<T>& tile, const Step& step) {
  constexpr Index kV = kWidth<T>;
  const Index m = tile.plan.inputs, samples = tile.layout.samples;
  const Rows<T> a = tile[step.a];
  Rows<T> rows{a.data + samples, a.stride};
  if (step.a.arena == Arena::kCotangents) {
    rows = tile.result();
    const Range range = tile.share(tile.plan.outputs, 1);
    for (Index input = 0; input < m; ++input) {
      const T scale = tile.scale.data ? element<T>(tile.scale, input) : T(1);
      for (Index i = range.begin; i < range.end; ++i) {
        store(rows[i] + input * samples, scale * load(a[input] + i * samples));
      }
    }
    wait_for_team(tile);
  }
  gram(tile, tile.jacobian_gram, rows, ceil_div(m * samples, kV),
       [=](Index k) { return Span{k * kV, kV, m * samples - k * kV}; });
}

// A saturated or piecewise linear unit would otherwise turn NaN or infinity into finite terms.
template <class T>
void spoil_non_finite(const Tile<T>& tile, Rows<T> output) {
  const Index n = tile.plan.outputs;
  for (Index s = 0; s < tile.live_samples(); ++s) {
    const Index sample = tile.first + s;
    bool finite = true;
    for (Index a = 0; a < tile.plan.inputs; ++a) {
      finite &= __builtin_isfinite(element<T>(tile.x, sample, a));
    }
    for (Index i = 0; i < n; ++i) finite &= __builtin_isfinite(output[i][s]);
    if (finite) continue;
    for (Index e = sample * n * n; e < (sample + 1) * n * n; ++e) {
      tile.jacobian_gram[e] = tile.hessian_gram[e] = __builtin_nan("");
    }
    for (Index i = 0; tile.trace && i < n; ++i) tile.trace[sample * n + i] = __builtin_nan("");
  }
}

template <class T>
void finish(const Tile<T>& tile, const Step& step) {
  const Index n = tile.plan.outputs, samples = tile.layout.samples, live = tile.live_samples();
  const Index count = tile.layout.pair_count;
  const bool in_jets = tile.plan.hessian == Hessian::kInJets;
  const Rows<T> rows = in_jets ? tile[step.a] : tile.result();
  const auto spans = [=, pairs = tile.pairs()](Index k) {
    return Span{in_jets ? pairs[k].lane : k * kWidth<T>, pairs[k].diagonal * samples,
                pairs[k].length};
  };
  if (count) gram(tile, tile.hessian_gram, rows, count, spans);
  wait_for_team(tile);
  if (tile.part) return;
  if (!count) __builtin_memset(tile.hessian_gram + tile.first * n * n, 0, live * n * n * 8);
  if (tile.trace) {
    double* trace = tile.trace + tile.first * n;
    __builtin_memset(trace, 0, live * n * 8);
    for (Index k = 0; k < count; ++k) {
      const Span span = spans(k);
      for (Index s = 0; s < smaller(span.single, live); ++s) {
        for (Index i = 0; i < n; ++i) trace[s * n + i] += rows[i][span.offset + s];
      }
    }
  }
  spoil_non_finite(tile, tile[step.a]);
}

}  // namespace sv::SV_TARGET::dense
