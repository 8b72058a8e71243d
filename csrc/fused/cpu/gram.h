// The results of a tile: both Grams and the Hessian's trace, summed in float64, and the output.
#pragma once

#include "fused/cpu/tile.h"

namespace sv::SV_TARGET::fused {

// One vector of a row. Its first `single` elements count once, the rest up to `length` twice.
struct Span {
  Index offset, single, length;
};

constexpr int kWide = kWidth<double>, kSide = kVectorRegisters == 32 ? 4 : 2;

// totals[r][c] = the weighted products of rows i + r and j + c, summed over the spans alone.
template <class T, class Spans>
void multiply_spans(double* totals, Rows<T> rows, Index i, Index j, Index last, Index count,
                    Spans spans) {
  constexpr int kV = kWidth<T>;
  const Vec<double> zero{};
  for (Index half = 0; half < kV; half += kWide) {
    const Bits<double> position = positions<double>() + half;
    Vec<double> sums[kSide][kSide] = {};
    for (Index k = 0; k < count; ++k) {
      const Span span = spans(k);
      const auto read = [&](Index row) {
        const Vec<double> wide = load_widened(rows[smaller(row, last)] + span.offset + half, kWide);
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
    for (int r = 0; r < kSide; ++r) {
      SV_UNROLL
      for (int c = 0; c < kSide; ++c) store(totals + (r * kWide + c) * kV + half, sums[r][c]);
    }
  }
}

// Turns `count` totals, `stride` apart, into that many neighbouring entries of each sample's Gram.
template <class T>
void write_entries(const Tile<T>& tile, double* to, const double* totals, Index stride, int count) {
  constexpr int kV = kWidth<T>;
  Vec<double> entries[kV];
  SV_UNROLL
  for (int half = 0; half < kV; half += kWide) {
    Vec<double> square[kWide];
    SV_UNROLL
    for (int c = 0; c < kWide; ++c) {
      square[c] = c < count ? load(totals + c * stride + half) : Vec<double>{};
    }
    transpose<double>(square);
    SV_UNROLL
    for (int e = 0; e < kWide; ++e) entries[half + e] = square[e];
  }
  const Index n = tile.list.outputs, samples = tile.layout.samples, live = tile.live_samples();
  for (Index s = 0; s < live; ++s, to += n * n) {
    Vec<double> total = entries[s];
    for (Index e = s + samples; e < kV; e += samples) total += entries[e];
    store_first(to, total, count);
  }
}

// out[s][i][j] = the weighted dot product of rows i and j over spans(0), ..., spans(count - 1).
template <class T, class Spans>
void gram(const Tile<T>& tile, double* out, Rows<T> rows, Index count, Spans spans) {
  constexpr int kV = kWidth<T>;
  const Index n = tile.list.outputs;
  out += tile.first * n * n;
  Index turn = 0;
  for (Index i = 0; i < n; i += kWide) {
    for (Index j = 0; j <= i; j += kWide) {
      if (tile.parts > 1 && turn++ % tile.parts != tile.part) continue;
      const int height = smaller(kWide, n - i), width = smaller(kWide, n - j);
      alignas(kVectorBytes) double totals[kWide][kWide][kV];
      for (Index r = 0; r < height; r += kSide) {
        for (Index c = 0; c < width; c += kSide) {
          multiply_spans(totals[r][c], rows, i + r, j + c, n - 1, count, spans);
        }
      }
      for (Index r = 0; r < height; ++r) {
        write_entries(tile, out + (i + r) * n + j, totals[r][0], kV, width);
      }
      for (Index c = 0; c < width && j < i; ++c) {
        write_entries(tile, out + (j + c) * n + i, totals[0][c], kWide * kV, height);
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
  const Index m = tile.list.inputs, samples = tile.layout.samples;
  const Rows<T> a = tile[step.a];
  Rows<T> rows{a.data + samples, a.stride};
  if (step.a.arena == Arena::kCotangents) {
    rows = tile.result();
    const Range range = tile.share(tile.list.outputs, 1);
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
  const Index n = tile.list.outputs;
  Vec<T> zero_if_finite{};
  for (Index i = 0; i < n; ++i) zero_if_finite += 0 * load(output[i]);
  for (Index s = 0; s < tile.live_samples(); ++s) {
    const Index sample = tile.first + s;
    bool finite = zero_if_finite[s] == 0;
    for (Index a = 0; a < tile.list.inputs; ++a) {
      finite &= __builtin_isfinite(element<T>(tile.x, sample, a));
    }
    if (finite) continue;
    for (Index e = sample * n * n; e < (sample + 1) * n * n; ++e) {
      tile.jacobian_gram[e] = tile.hessian_gram[e] = __builtin_nan("");
    }
    for (Index i = 0; tile.trace && i < n; ++i) tile.trace[sample * n + i] = __builtin_nan("");
  }
}

template <class T>
void write_output(const Tile<T>& tile, Rows<T> values) {
  const Index n = tile.list.outputs, live = tile.live_samples();
  T* output = static_cast<T*>(tile.output) + tile.first * n;
  for (Index s = 0; s < live; ++s) {
    for (Index i = 0; i < n; ++i) output[s * n + i] = values[i][s];
  }
}

template <class T>
void finish(const Tile<T>& tile, const Step& step) {
  const Index n = tile.list.outputs, samples = tile.layout.samples, live = tile.live_samples();
  const Index count = tile.layout.pair_count;
  const bool in_jets = tile.list.hessian == Hessian::kInJets;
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
  if (tile.output) write_output(tile, tile[step.a]);
  spoil_non_finite(tile, tile[step.a]);
}

}  // namespace sv::SV_TARGET::fused
