// The sweep's contraction: H_i += the sum over units u of c_iu times the pairs of u's tangents.
// The pairs exist only in registers. Threads that work on one tile share them.
#pragma once

#include "fused/cpu/jets.h"

namespace sv::SV_TARGET::fused {

// Terms of the form weights[term][row] * left[a] * right[b], few enough for the first-level cache.
template <class T>
struct Terms {
  const T *left[kTermsAtOnce], *right[kTermsAtOnce];
  Index count;
  T* weights;
};

// Adds the terms to Height rows of `out`, for pairs[range]. With no pairs, vector j of a row
// takes vector j of `right`, times the first lane of `left`.
template <class T, int Height, class Repeat>
__attribute__((noinline)) void add_terms(Rows<T> out, const Terms<T>& terms, const Pair* pairs,
                                         Range range, Repeat repeat) {
  constexpr int kV = kWidth<T>;
  const Index count = terms.count;
  for (Index j = range.begin; j < range.end; j += kPairsAtOnce) {
    Index left[kPairsAtOnce], right[kPairsAtOnce];
    SV_UNROLL
    for (int p = 0; p < kPairsAtOnce; ++p) {
      left[p] = pairs ? pairs[j + p].left : 0;
      right[p] = pairs ? pairs[j + p].right : (j + p) * kV;
    }
    Vec<T> sums[Height][kPairsAtOnce] = {};
    const T* weights = terms.weights;
    Index k = 0;
    do {
      Vec<T> products[kPairsAtOnce];
      SV_UNROLL
      for (int p = 0; p < kPairsAtOnce; ++p) {
        products[p] = repeat(terms.left[k] + left[p]) * load(terms.right[k] + right[p]);
      }
      SV_UNROLL
      for (int r = 0; r < Height; ++r, weights += kV) {
        Vec<T> weight = load(weights);
        keep_in_register(weight);
        SV_UNROLL
        for (int p = 0; p < kPairsAtOnce; ++p) sums[r][p] += weight * products[p];
      }
    } while (++k < count);
    T* to = out.data + j * kV;
    SV_UNROLL
    for (int r = 0; r < Height; ++r, to += out.stride) {
      SV_UNROLL
      for (int p = 0; p < kPairsAtOnce; ++p) store(to + p * kV, load(to + p * kV) + sums[r][p]);
    }
  }
}

template <class T>
SV_HD bool any_nonzero(const T* lane, Index samples) {
  for (Index s = 0; s < samples; ++s) {
    if (lane[s] != 0) return true;
  }
  return false;
}

// With fewer than 32, loading and storing the Hessian would cost more than is saved.
inline Index terms_in_cache(Index row_bytes) {
  constexpr Index kCacheBytes = 28 << 10;
  const Index fitting = kCacheBytes / (row_bytes + kOutputsAtOnce * kVectorBytes);
  return larger(32, smaller(fitting, kTermsAtOnce));
}

// Gathers terms, and adds them to `rows` rows of `out` whenever it holds enough.
template <class T>
class Contraction {
  static constexpr Index kV = kWidth<T>;
  const Rows<T> out;
  const Pair* const pairs;
  const Range range;
  const Index rows, samples, capacity;
  Terms<T> terms;
  const T *cotangents[kTermsAtOnce], *factors[kTermsAtOnce];

 public:
  Contraction(const Tile<T>& tile, Rows<T> out, Index rows, const Pair* pairs, Range range)
      : out(out), pairs(pairs), range(range), rows(rows), samples(tile.layout.samples),
        capacity(terms_in_cache(tile.layout.jet_pitch * sizeof(T))) {
    terms.count = 0;
    terms.weights = tile.spare;
  }

  // Row i gains lane i of `cotangent`, times the first lane of `factor`, times the pairs.
  SV_HD void add(const T* cotangent, const T* factor, const T* left, const T* right) {
    const Index k = terms.count++;
    cotangents[k] = cotangent, factors[k] = factor, terms.left[k] = left, terms.right[k] = right;
    if (terms.count == capacity) flush();
  }

  __attribute__((noinline)) void flush() {
    with_repeater<T>(samples, [&](auto repeat) { flush(repeat); });
    terms.count = 0;
  }

 private:
  template <class Repeat>
  void flush(Repeat repeat) {
    for (Index blocks = ceil_div(rows, kOutputsAtOnce), row = 0; blocks && terms.count; --blocks) {
      const Index height = ceil_div(rows - row, blocks);
      T* to = terms.weights;
      for (Index k = 0; k < terms.count; ++k) {
        const Vec<T> factor = repeat(factors[k]);
        const T* from = cotangents[k] + row * samples;
        for (Index r = 0; r < height; ++r, to += kV, from += samples) {
          store(to, factor * repeat(from));
        }
      }
      with_constant<kOutputsAtOnce>(height, [&](auto constant) {
        add_terms<T, constant()>({out[row], out.stride}, terms, pairs, range, repeat);
      });
      row += height;
    }
  }
};

// Of a product's two factors, b is the larger.
template <class T>
void contract(const Tile<T>& tile, const Step& step) {
  constexpr Index kV = kWidth<T>;
  const Rows<T> cotangent = tile[step.a], x = tile[step.b], hessian = tile.result();
  const Index n = tile.list.outputs, size = step.b.size;
  const Range range = tile.share(tile.layout.pair_count, kPairsAtOnce);
  const Repeater<T> repeat = tile.repeater();
  T* const scratch = tile.spare + kTermsAtOnce * kOutputsAtOnce * kV;
  T ones[kV];
  store(ones, splat<T>(1));
  const auto add_to_hessian = [&](auto term) {
    for (Index i = 0; i < n; ++i) {
      for (Index j = range.begin; j < range.end; ++j) {
        store(hessian[i] + j * kV, load(hessian[i] + j * kV) + term(i, j));
      }
    }
  };

  if (step.c.arena == Arena::kTables) {
    // Units that are only summed, as in a variance, share a cotangent, which is applied last.
    const bool summed = step.a.size < size;
    if (summed) __builtin_memset(scratch, 0, hessian.stride * sizeof(T));
    Contraction<T> sums(tile, summed ? Rows<T>{scratch, 0} : hessian, summed ? 1 : n, tile.pairs(),
                        range);
    const Rows<T> second = tile.plane(step.c, 1);
    for (Index u = 0; u < size; ++u) {
      if (!any_nonzero(second[u], tile.layout.samples)) continue;
      sums.add(summed ? ones : cotangent[u], second[u], x[u], x[u]);
    }
    sums.flush();
    if (!summed) return;
    add_to_hessian([&](Index i, Index j) {
      return repeat(cotangent.data + i * tile.layout.samples) * load(scratch + j * kV);
    });
  } else if (const Rows<T> y = tile[step.c]; step.c.size < size) {
    // With one factor common to all units, as in a norm, each output needs only the sum of
    // c_iu x_u, which takes m lanes and not all their pairs.
    const Rows<T> folded{scratch, tile.layout.folded_pitch()};
    __builtin_memset(scratch, 0, n * folded.stride * sizeof(T));
    Contraction<T> sums(tile, folded, n, nullptr, {0, tile.layout.jet_length / kV});
    for (Index u = 0; u < size; ++u) sums.add(cotangent[u], ones, ones, x[u]);
    sums.flush();
    add_to_hessian(
        [&](Index i, Index j) { return crossed(repeat, folded[i], y.data, tile.pairs()[j]); });
  } else {
    Contraction<T> sums(tile, hessian, n, tile.pairs(), range);
    for (Index u = 0; u < size; ++u) {
      sums.add(cotangent[u], ones, x[u], y[u]);
      sums.add(cotangent[u], ones, y[u], x[u]);
    }
    sums.flush();
  }
}

}  // namespace sv::SV_TARGET::fused
