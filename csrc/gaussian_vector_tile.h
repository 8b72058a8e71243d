// The CPU's tile: one register of samples, for a team of one lane. Tensors are transposed into it a
// square at a time. A short last tile repeats its last sample, so the body needs no masks.
#pragma once

#include <utility>

#include "gaussian_tile.h"
#include "simd.h"

namespace sv::SV_TARGET::gaussian {

struct VectorTile {
  using Value = Vec<double>;
  static constexpr int samples = kWidth<double>;
  static constexpr int block = 4;  // independent sums hide the latency of a multiply-add
  static SV_HD int pitch(int columns) { return columns; }

  int64_t row[samples];
  SV_HD VectorTile(int64_t item, int64_t batch) {
    for (int s = 0; s < samples; ++s) row[s] = smaller(item * samples + s, batch - 1);
  }

  static SV_HD Value root(Value x) {
    Value out{};
    SV_UNROLL
    for (int s = 0; s < samples; ++s) out[s] = std::sqrt(x[s]);
    return out;
  }
  static SV_HD bool any(Value x) {
    const auto flags = x != 0;
    int64_t found = 0;
    for (int s = 0; s < samples; ++s) found |= flags[s];
    return found;
  }
  // Multiplies mantissas and adds exponents, which cannot overflow and leaves one logarithm.
  static SV_HD Value log_product(const Value* x, int begin, int end, int step) {
    Words exponent{};
    Value mantissa = Value{} + 1;
    for (int i = begin; i < end; i += step) mantissa *= split(x[i], exponent);
    mantissa = split(mantissa, exponent);
    // log m = 2·atanh(s). With |s| < 0.172, the terms after s²¹ are below 1e-18 of the first.
    const Value s = (mantissa - 1) / (mantissa + 1);
    Value series{};
    SV_UNROLL
    for (int power = 21; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
    return series * s + M_LN2 * __builtin_convertvector(exponent, Value);
  }

  SV_HD Value get(const Array& array) const {
    return get(array, std::make_index_sequence<samples>{});
  }
  SV_HD void set(const Array& array, Value value) const {
    for (int s = 0; s < samples; ++s) array.set(row[s], 0, value[s]);
  }

  template <bool Add, class Team>
  SV_HD void read(const Team&, const Array& array, int rows, int columns, Value* matrix,
                  Value scale) const {
    if (array.wide) gather<double, Add>(array, rows * columns, matrix, scale);
    else gather<float, Add>(array, rows * columns, matrix, scale);
  }

  template <class Team>
  SV_HD void write(const Team&, const Array& array, int rows, int columns, const Value* matrix,
                   Value scale) const {
    if (array.wide) scatter<double>(array, rows * columns, matrix, scale);
    else scatter<float>(array, rows * columns, matrix, scale);
  }

 private:
  using Words = Bits<double>;

  template <std::size_t... S>
  SV_HD Value get(const Array& array, std::index_sequence<S...>) const {
    return Value{array.get(row[S], 0)...};
  }

  // x / 2^e, in [√½, √2), for a positive normal x. Adds e to `exponent`.
  static SV_HD Value split(Value x, Words& exponent) {
    constexpr int64_t kRootHalf = 0x3fe6a09e667f3bcd, kSize = 0x7fffffffffffffff;
    const Words bits = Words(x) & kSize, e = (bits - kRootHalf) >> 52;
    exponent += e;
    return Value(bits - e * (int64_t(1) << 52));
  }

  template <class T, bool Add>
  __attribute__((noinline)) void gather(const Array& array, int count, Value* to,
                                        Value scale) const {
    const T* from[samples];
    for (int s = 0; s < samples; ++s)
      from[s] = static_cast<const T*>(array.data) + row[s] * array.stride;
    in_squares(count, [&](int first, int width) __attribute__((always_inline)) {
      Value square[samples];
      SV_UNROLL
      for (int s = 0; s < samples; ++s) square[s] = load_widened(from[s] + first, width);
      transpose<double>(square);
      SV_UNROLL
      for (int e = 0; e < samples; ++e)
        if (e < width) to[first + e] = Add ? to[first + e] + scale * square[e] : scale * square[e];
    });
  }

  template <class T>
  __attribute__((noinline)) void scatter(const Array& array, int count, const Value* from,
                                         Value scale) const {
    T* to[samples];
    for (int s = 0; s < samples; ++s) to[s] = static_cast<T*>(array.data) + row[s] * array.stride;
    in_squares(count, [&](int first, int width) __attribute__((always_inline)) {
      Value square[samples];
      SV_UNROLL
      for (int e = 0; e < samples; ++e) square[e] = e < width ? scale * from[first + e] : Value{};
      transpose<double>(square);
      SV_UNROLL
      for (int s = 0; s < samples; ++s) store_narrowed(to[s] + first, square[s], width);
    });
  }

  template <class Move>
  static SV_HD void in_squares(int count, const Move& move) {
    int first = 0;
    for (; first + samples <= count; first += samples) move(first, samples);
    if (first < count) move(first, count - first);
  }
};

}  // namespace sv::SV_TARGET::gaussian
