// The sweep's contraction: H_i += the sum over units u of c_iu times the pairs of u's tangents.
// The pairs exist only a few vectors at a time, in the first-level cache. Threads share the pairs.
#pragma once

#include "dense_jets.h"
#include "dense_matmul.h"

namespace sv::SV_TARGET::dense {

// A product whose left factor differs from sample to sample, over kPairsAtOnce vectors.
template <class T, int Height = 6>
void multiply_outputs(const Product<T>& product, Range range) {
  const Index whole = range.end - (range.end - range.begin) % Height;
  if (whole > range.begin) {
    multiply_rows<T, Height, kPairsAtOnce, true>(product, {range.begin, whole});
  }
  if constexpr (Height > 1) {
    if (whole < range.end) multiply_outputs<T, Height - 1>(product, {whole, range.end});
  }
}

template <class T>
SV_HD bool any_nonzero(const T* lane, Index samples) {
  for (Index s = 0; s < samples; ++s) {
    if (lane[s] != 0) return true;
  }
  return false;
}

template <class T>
void contract(const Tile<T>& tile, const Step& step) {
  constexpr Index kV = kWidth<T>;
  const Rows<T> cotangent = tile[step.a], x = tile[step.b], hessian = tile.result();
  const bool is_function = step.c.arena == Arena::kTables;
  const Rows<T> y = is_function ? tile.plane(step.c, 1) : tile[step.c];
  const Index n = tile.plan.outputs, samples = tile.layout.samples;
  const Index size = larger(step.b.size, step.c.size);
  const Repeater<T> repeat = tile.repeater();
  const Range range = tile.share(tile.layout.pair_count, kPairsAtOnce);
  T *weights = tile.spare, *products = weights + kUnitsAtOnce * n * kV;

  for (Index next = 0; next < size;) {
    Index units[kUnitsAtOnce], count = 0;
    for (; next < size && count < kUnitsAtOnce; ++next) {
      units[count] = next;
      count += !is_function || any_nonzero(y[next], samples);
    }
    if (!count) break;
    for (Index k = 0; k < count; ++k) {
      const Vec<T> second = is_function ? repeat(y[units[k]]) : splat<T>(1);
      const T* from = cotangent[units[k]];
      for (Index i = 0; i < n; ++i) {
        store(weights + (k * n + i) * kV, second * repeat(from + i * samples));
      }
    }
    for (Index first = range.begin; first < range.end; first += kPairsAtOnce) {
      const Pair* pairs = tile.pairs() + first;
      const auto fill = [&](auto product) {
        for (Index k = 0; k < count; ++k) {
          SV_UNROLL
          for (int p = 0; p < kPairsAtOnce; ++p) {
            store(products + (k * kPairsAtOnce + p) * kV, product(units[k], pairs[p]));
          }
        }
      };
      if (is_function) {
        fill([&](Index u, const Pair& p) { return repeat(x[u] + p.left) * load(x[u] + p.right); });
      } else {
        fill([&](Index u, const Pair& p) { return crossed(repeat, x[u], y[u], p); });
      }
      const Rows<T> out{hessian.data + first * kV, hessian.stride};
      multiply_outputs<T>({out, out, {products, kPairsAtOnce * kV}, weights, kV, n * kV, count},
                          {0, n});
    }
  }
}

}  // namespace sv::SV_TARGET::dense
