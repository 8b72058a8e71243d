// The sweep's contraction: H_i += the sum over units u of c_iu times the pairs of u's tangents.
// The pairs exist only a few vectors at a time, in the first-level cache. Threads share the pairs.
#pragma once

#include "dense_jets.h"
#include "dense_matmul.h"

namespace sv::SV_TARGET::dense {

template <class T>
SV_HD bool any_nonzero(const T* lane, Index samples) {
  for (Index s = 0; s < samples; ++s) {
    if (lane[s] != 0) return true;
  }
  return false;
}

template <class T>
class Contraction {
  static constexpr Index kV = kWidth<T>;
  const Tile<T>& tile;
  const Index n = tile.plan.outputs, samples = tile.layout.samples;
  const Repeater<T> repeat = tile.repeater();
  const Range range = tile.share(tile.layout.pair_count, kPairsAtOnce);
  const Rows<T> hessian = tile.result();
  T *const weights = tile.spare, *const products = weights + kUnitsAtOnce * n * kV;

  // Makes `factor` times a row of cotangents the weights of the k-th unit of a group.
  SV_HD void set_weights(Index k, const T* cotangent, Vec<T> factor) const {
    T* to = weights + k * n * kV;
    for (Index i = 0; i < n; ++i) store(to + i * kV, factor * repeat(cotangent + i * samples));
  }

  // Adds weights times `right` to kPairsAtOnce vectors of every row of `out`, from `column` on.
  void accumulate(Rows<T> out, Index column, Rows<T> right, Index units) const {
    constexpr Index kMostRows = 6;
    out.data += column;
    const Product<T> product{out, out, right, weights, kV, n * kV, units};
    for (Index blocks = ceil_div(n, kMostRows), row = 0; blocks; --blocks) {
      const Index height = ceil_div(n - row, blocks);
      with_constant<kMostRows>(height, [&](auto rows) {
        multiply_rows<T, rows(), kPairsAtOnce, true>(product, {row, row + height});
      });
      row += height;
    }
  }

  // Adds a group of units whose weights are set, where make(k) gives the pairs of the k-th.
  template <class Make>
  SV_HD void add_units(Index units, Make make) const {
    for (Index first = range.begin; first < range.end; first += kPairsAtOnce) {
      Pair pairs[kPairsAtOnce];
      __builtin_memcpy(pairs, tile.pairs() + first, sizeof pairs);
      T* to = products;
      for (Index k = 0; k < units; ++k) {
        const auto product = make(k);
        SV_UNROLL
        for (int p = 0; p < kPairsAtOnce; ++p, to += kV) store(to, product(pairs[p]));
      }
      accumulate(hessian, first * kV, {products, kPairsAtOnce * kV}, units);
    }
  }

 public:
  explicit Contraction(const Tile<T>& tile) : tile(tile) {}

  // A unit whose f'' is zero in every sample of the tile is passed over.
  void of_function(Rows<T> cotangent, Rows<T> z, Rows<T> second, Index size) const {
    for (Index next = 0; next < size;) {
      Index units[kUnitsAtOnce], count = 0;
      for (; next < size && count < kUnitsAtOnce; ++next) {
        units[count] = next;
        count += any_nonzero(second[next], samples);
      }
      if (!count) return;
      for (Index k = 0; k < count; ++k) {
        set_weights(k, cotangent[units[k]], repeat(second[units[k]]));
      }
      add_units(count, [&](Index k) {
        return [&, t = z[units[k]]](Pair p) { return repeat(t + p.left) * load(t + p.right); };
      });
    }
  }

  // Units that are only summed, as in a variance, share a cotangent and so count as one.
  void of_summed_function(const T* cotangent, Rows<T> z, Rows<T> second, Index size) const {
    set_weights(0, cotangent, splat<T>(1));
    for (Index first = range.begin; first < range.end; first += kPairsAtOnce) {
      const Pair* pairs = tile.pairs() + first;
      Vec<T> sums[kPairsAtOnce] = {};
      for (Index u = 0; u < size; ++u) {
        const Vec<T> factor = repeat(second[u]);
        SV_UNROLL
        for (int p = 0; p < kPairsAtOnce; ++p) {
          sums[p] += factor * repeat(z[u] + pairs[p].left) * load(z[u] + pairs[p].right);
        }
      }
      SV_UNROLL
      for (int p = 0; p < kPairsAtOnce; ++p) store(products + p * kV, sums[p]);
      accumulate(hessian, first * kV, {products, 0}, 1);
    }
  }

  void of_product(Rows<T> cotangent, Rows<T> x, Rows<T> y, Index size) const {
    for (Index u = 0; u < size; u += kUnitsAtOnce) {
      const Index count = smaller(kUnitsAtOnce, size - u);
      for (Index k = 0; k < count; ++k) set_weights(k, cotangent[u + k], splat<T>(1));
      add_units(count, [&](Index k) {
        return [&, a = x[u + k], b = y[u + k]](Pair p) { return crossed(repeat, a, b, p); };
      });
    }
  }

  // With one factor y common to all units, as in a norm, each output needs only the sum of
  // c_iu x_u, which takes m lanes and not all their pairs.
  void of_broadcast_product(Rows<T> cotangent, Rows<T> x, const T* y, Index size) const {
    const Rows<T> folded{products + kUnitsAtOnce * kPairsAtOnce * kV, tile.layout.folded_pitch()};
    __builtin_memset(folded.data, 0, n * folded.stride * sizeof(T));
    for (Index u = 0; u < size; u += kUnitsAtOnce) {
      const Index count = smaller(kUnitsAtOnce, size - u);
      for (Index k = 0; k < count; ++k) set_weights(k, cotangent[u + k], splat<T>(1));
      for (Index c = 0; c < tile.layout.jet_length; c += kPairsAtOnce * kV) {
        accumulate(folded, c, {x[u] + c, x.stride}, count);
      }
    }
    for (Index i = 0; i < n; ++i) {
      for (Index p = range.begin; p < range.end; ++p) {
        T* to = hessian[i] + p * kV;
        store(to, load(to) + crossed(repeat, folded[i], y, tile.pairs()[p]));
      }
    }
  }
};

// Of a product's two factors, b is the larger.
template <class T>
void contract(const Tile<T>& tile, const Step& step) {
  const Contraction<T> contraction(tile);
  const Rows<T> cotangent = tile[step.a], x = tile[step.b];
  const Index size = step.b.size;
  if (step.c.arena == Arena::kTables) {
    const Rows<T> second = tile.plane(step.c, 1);
    if (step.a.size < size) contraction.of_summed_function(cotangent.data, x, second, size);
    else contraction.of_function(cotangent, x, second, size);
  } else if (step.c.size < size) {
    contraction.of_broadcast_product(cotangent, x, tile[step.c].data, size);
  } else {
    contraction.of_product(cotangent, x, tile[step.c], size);
  }
}

}  // namespace sv::SV_TARGET::dense
