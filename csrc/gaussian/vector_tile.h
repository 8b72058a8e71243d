// The CPU's tile: two registers of samples, for a team of one lane. Tensors are transposed into it
// a square at a time. A short last tile repeats its last sample, so the body needs no masks.
#pragma once

#include <utility>

#include "gaussian/tile.h"
#include "common/simd.h"

namespace sv::SV_TARGET::gaussian {

using Half = Vec<double>;

// Two registers that act as one. A factorisation is a chain of steps that each wait for the last,
// and a second chain beside it saves a quarter of the time at n = 8 (AVX2, AMD EPYC).
struct Pair {
  Half half[2];

  // Written out, since GCC would copy the struct through memory 16 bytes at a time.
  SV_HD Pair(Half first = Half{}, Half second = Half{}) : half{first, second} {}
  SV_HD Pair(const Pair& other) : half{other.half[0], other.half[1]} {}
  SV_HD Pair& operator=(const Pair& other) {
    half[0] = other.half[0], half[1] = other.half[1];
    return *this;
  }
};
struct Flags {
  decltype(Half{} < Half{}) half[2];
};

#define SV_PAIR_OPERATOR(Result, op)                                                            \
  SV_HD Result operator op(Pair a, Pair b) {                                                    \
    return {a.half[0] op b.half[0], a.half[1] op b.half[1]};                                    \
  }                                                                                             \
  SV_HD Result operator op(Pair a, double b) { return {a.half[0] op b, a.half[1] op b}; }       \
  SV_HD Result operator op(double a, Pair b) { return {a op b.half[0], a op b.half[1]}; }
SV_PAIR_OPERATOR(Pair, +)
SV_PAIR_OPERATOR(Pair, -)
SV_PAIR_OPERATOR(Pair, *)
SV_PAIR_OPERATOR(Pair, /)
SV_PAIR_OPERATOR(Flags, ==)
SV_PAIR_OPERATOR(Flags, !=)
SV_PAIR_OPERATOR(Flags, <)
SV_PAIR_OPERATOR(Flags, <=)
SV_PAIR_OPERATOR(Flags, >)
#undef SV_PAIR_OPERATOR

SV_HD Pair operator-(Pair a) { return {-a.half[0], -a.half[1]}; }
SV_HD void operator+=(Pair& a, Pair b) { a = a + b; }
SV_HD void operator-=(Pair& a, Pair b) { a = a - b; }
SV_HD Pair pick(Flags where, Pair yes, Pair no) {
  return {where.half[0] ? yes.half[0] : no.half[0], where.half[1] ? yes.half[1] : no.half[1]};
}

struct VectorTile {
  using Value = Pair;
  static constexpr int width = kWidth<double>, samples = 2 * width;
  static constexpr int block = 4;  // independent sums hide the latency of a multiply-add
  // Rows a power of two apart would share a few sets of the cache.
  static SV_HD int pitch(int columns) { return columns + (columns && columns % 16 == 0); }

  int64_t row[samples];
  SV_HD VectorTile(int64_t item, int64_t batch) {
    for (int s = 0; s < samples; ++s) row[s] = smaller(item * samples + s, batch - 1);
  }

  static SV_HD Value root(Value x) { return {root(x.half[0]), root(x.half[1])}; }
  static SV_HD bool any(Value x) {
    const auto flags = (x.half[0] != 0) | (x.half[1] != 0);
    int64_t found = 0;
    for (int s = 0; s < width; ++s) found |= flags[s];
    return found;
  }
  // Multiplies mantissas and adds exponents, which cannot overflow and leaves one logarithm.
  static SV_HD Value log_product(const Value* x, int begin, int end, int step) {
    Words exponent[2] = {};
    const auto reduced = [&](Value value) __attribute__((always_inline)) {
      return Value{split(value.half[0], exponent[0]), split(value.half[1], exponent[1])};
    };
    Value mantissa = Value{} + 1;
    for (int i = begin; i < end; i += step) mantissa = mantissa * reduced(x[i]);
    mantissa = reduced(mantissa);
    // log m = 2·atanh(s). With |s| < 0.172, the terms after s²¹ are below 1e-18 of the first.
    const Value s = (mantissa - 1) / (mantissa + 1);
    Value series{};
    SV_UNROLL
    for (int power = 21; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
    return series * s + M_LN2 * Value{__builtin_convertvector(exponent[0], Half),
                                      __builtin_convertvector(exponent[1], Half)};
  }

  SV_HD Value get(const Array& array) const {
    constexpr auto lanes = std::make_index_sequence<width>{};
    return {get(array, row, lanes), get(array, row + width, lanes)};
  }
  SV_HD void set(const Array& array, Value value) const {
    for (int s = 0; s < samples; ++s) array.set(row[s], 0, value.half[s / width][s % width]);
  }

  template <bool Add, class Team>
  SV_HD void read(const Team&, const Array& array, int rows, int columns, Value* matrix,
                  Value scale) const {
    in_runs(rows, columns, [&](int start, int count, int at) __attribute__((always_inline)) {
      if (array.wide) gather<double, Add>(array, start, count, matrix + at, scale);
      else gather<float, Add>(array, start, count, matrix + at, scale);
    });
  }

  template <class Team>
  SV_HD void write(const Team&, const Array& array, int rows, int columns, const Value* matrix,
                   Value scale) const {
    in_runs(rows, columns, [&](int start, int count, int at) __attribute__((always_inline)) {
      if (array.wide) scatter<double>(array, start, count, matrix + at, scale);
      else scatter<float>(array, start, count, matrix + at, scale);
    });
  }

 private:
  using Words = Bits<double>;

  template <std::size_t... S>
  static SV_HD Half get(const Array& array, const int64_t* rows, std::index_sequence<S...>) {
    return Half{array.get(rows[S], 0)...};
  }

  static SV_HD Half root(Half x) {
    Half out{};
    SV_UNROLL
    for (int s = 0; s < width; ++s) out[s] = std::sqrt(x[s]);
    return out;
  }

  // x / 2^e, in [√½, √2), for a positive normal x. Adds e to `exponent`.
  static SV_HD Half split(Half x, Words& exponent) {
    constexpr int64_t kRootHalf = 0x3fe6a09e667f3bcd, kSize = 0x7fffffffffffffff;
    const Words bits = Words(x) & kSize, e = (bits - kRootHalf) >> 52;
    exponent += e;
    return Half(bits - e * (int64_t(1) << 52));
  }

  template <class T, bool Add>
  __attribute__((noinline)) void gather(const Array& array, int start, int count, Value* to,
                                        Value scales) const {
    for (int h = 0; h < 2; ++h) {
      const Half scale = scales.half[h];
      const T* from[width];
      for (int s = 0; s < width; ++s)
        from[s] = static_cast<const T*>(array.data) + row[h * width + s] * array.stride + start;
      in_squares(count, [&](int first, int size) __attribute__((always_inline)) {
        Half square[width];
        SV_UNROLL
        for (int s = 0; s < width; ++s) square[s] = load_widened(from[s] + first, size);
        transpose<double>(square);
        SV_UNROLL
        for (int e = 0; e < width; ++e) {
          if (e >= size) continue;
          Half& entry = to[first + e].half[h];
          entry = Add ? entry + scale * square[e] : scale * square[e];
        }
      });
    }
  }

  template <class T>
  __attribute__((noinline)) void scatter(const Array& array, int start, int count,
                                         const Value* from, Value scales) const {
    for (int h = 0; h < 2; ++h) {
      const Half scale = scales.half[h];
      T* to[width];
      for (int s = 0; s < width; ++s)
        to[s] = static_cast<T*>(array.data) + row[h * width + s] * array.stride + start;
      in_squares(count, [&](int first, int size) __attribute__((always_inline)) {
        Half square[width];
        SV_UNROLL
        for (int e = 0; e < width; ++e)
          square[e] = e < size ? scale * from[first + e].half[h] : Half{};
        transpose<double>(square);
        SV_UNROLL
        for (int s = 0; s < width; ++s) store_narrowed(to[s] + first, square[s], size);
      });
    }
  }

  // move(place in the tensor, count, place in the matrix) for each run that has no padding.
  template <class Move>
  static SV_HD void in_runs(int rows, int columns, const Move& move) {
    if (pitch(columns) == columns) return move(0, rows * columns, 0);
    for (int i = 0; i < rows; ++i) move(i * columns, columns, i * pitch(columns));
  }

  template <class Move>
  static SV_HD void in_squares(int count, const Move& move) {
    int first = 0;
    for (; first + width <= count; first += width) move(first, width);
    if (first < count) move(first, count - first);
  }
};

}  // namespace sv::SV_TARGET::gaussian
