// How the Gaussian kernels move samples between tensors and a team's scratch memory.
//
// A tile is the samples that one team works on, and a Value holds one float64 for each of them.
// On CUDA that is one sample and a double. On CPU it is a SIMD register's worth of samples, so the
// same body runs vectorised across them, however small n is.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "team.h"

namespace sv::SV_TARGET::gaussian {

// A tensor of float32 or float64 whose samples are each contiguous.
struct Array {
  void* data = nullptr;
  int64_t stride = 0;  // between samples, in elements; 0 shares one sample
  bool wide = true;

  SV_HD explicit operator bool() const { return data != nullptr; }
  SV_HD double get(int64_t row, int64_t index) const {
    const int64_t at = row * stride + index;
    return wide ? static_cast<const double*>(data)[at] : static_cast<const float*>(data)[at];
  }
  SV_HD void set(int64_t row, int64_t index, double value) const {
    const int64_t at = row * stride + index;
    if (wide) static_cast<double*>(data)[at] = value;
    else static_cast<float*>(data)[at] = float(value);
  }
};

// One sample. Neighbouring lanes move neighbouring elements, so global accesses coalesce.
struct ScalarTile {
  using Value = double;
  static constexpr int samples = 1;
  static constexpr int block = 1;  // matrix rows that a lane multiplies at once
  // An odd pitch puts the entries of a column in different banks of shared memory.
  static SV_HD int pitch(int columns) { return columns | 1; }

  int64_t row;
  SV_HD ScalarTile(int64_t item, int64_t) : row(item) {}

  static SV_HD Value root(Value x) { return sqrt(x); }
  static SV_HD bool any(Value x) { return x != 0; }
  static SV_HD Value log_product(const Value* x, int begin, int end, int step) {
    Value sum = 0;
    for (int i = begin; i < end; i += step) sum += log(x[i]);
    return sum;
  }

  SV_HD Value get(const Array& array) const { return array.get(row, 0); }
  SV_HD void set(const Array& array, Value value) const { array.set(row, 0, value); }

  // matrix = scale * array, or += with Add.
  template <bool Add, class Team>
  SV_HD void read(const Team& team, const Array& array, int rows, int columns, Value* matrix,
                  Value scale) const {
    for (int e = team.lane; e < rows * columns; e += team.lanes) {
      Value& entry = matrix[e + e / columns * (pitch(columns) - columns)];
      entry = Add ? entry + scale * array.get(row, e) : scale * array.get(row, e);
    }
  }

  // array = scale * matrix.
  template <class Team>
  SV_HD void write(const Team& team, const Array& array, int rows, int columns,
                   const Value* matrix, Value scale) const {
    for (int e = team.lane; e < rows * columns; e += team.lanes)
      array.set(row, e, scale * matrix[e + e / columns * (pitch(columns) - columns)]);
  }
};

#ifndef __CUDACC__

// One register of samples, for a team of one lane. A short last tile repeats its last sample, so
// nothing needs a mask.
struct VectorTile {
#if defined(__AVX512F__)
  static constexpr int samples = 8;
#elif defined(__AVX2__)
  static constexpr int samples = 4;
#else
  static constexpr int samples = 2;
#endif
  static constexpr int block = 4;  // independent sums hide the latency of a multiply-add
  typedef double Value __attribute__((vector_size(8 * samples)));
  typedef float Narrow __attribute__((vector_size(4 * samples)));
  typedef int64_t Bits __attribute__((vector_size(8 * samples)));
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
    Bits exponent{};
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
    return get(array, Each{});
  }
  SV_HD void set(const Array& array, Value value) const {
    for (int s = 0; s < samples; ++s) array.set(row[s], 0, value[s]);
  }

  template <bool Add, class Team>
  SV_HD void read(const Team&, const Array& array, int rows, int columns, Value* matrix,
                  Value scale) const {
    if (array.wide) gather<double, Value, Add>(array, rows * columns, matrix, scale);
    else gather<float, Narrow, Add>(array, rows * columns, matrix, scale);
  }

  template <class Team>
  SV_HD void write(const Team&, const Array& array, int rows, int columns, const Value* matrix,
                   Value scale) const {
    if (array.wide) scatter<double, Value>(array, rows * columns, matrix, scale);
    else scatter<float, Narrow>(array, rows * columns, matrix, scale);
  }

 private:
  using Each = std::make_index_sequence<samples>;

  template <std::size_t... S>
  SV_HD Value get(const Array& array, std::index_sequence<S...>) const {
    return Value{array.get(row[S], 0)...};
  }

  // x / 2^e, in [√½, √2), for a positive normal x. Adds e to `exponent`.
  static SV_HD Value split(Value x, Bits& exponent) {
    constexpr int64_t kRootHalf = 0x3fe6a09e667f3bcd, kSize = 0x7fffffffffffffff;
    const Bits bits = Bits(x) & kSize, e = (bits - kRootHalf) >> 52;
    exponent += e;
    return Value(bits - e * (int64_t(1) << 52));
  }

  template <int Step, std::size_t... S>
  static SV_HD void exchange(Value& a, Value& b, std::index_sequence<S...>) {
    const Value low = {(S & Step ? b[S ^ Step] : a[S])...};
    const Value high = {(S & Step ? b[S] : a[S ^ Step])...};
    a = low, b = high;
  }

  template <int Step = 1>
  static SV_HD void transpose(Value (&square)[samples]) {
    if constexpr (Step < samples) {
      SV_UNROLL
      for (int s = 0; s < samples; ++s)
        if (!(s & Step)) exchange<Step>(square[s], square[s | Step], Each{});
      transpose<2 * Step>(square);
    }
  }

  template <class T, std::size_t... S>
  static SV_HD Value column(const T* const (&from)[samples], int e, std::index_sequence<S...>) {
    return Value{double(from[S][e])...};
  }

  template <class T, class Stored, bool Add>
  __attribute__((noinline)) void gather(const Array& array, int count, Value* to,
                                        Value scale) const {
    const T* from[samples];
    for (int s = 0; s < samples; ++s)
      from[s] = static_cast<const T*>(array.data) + row[s] * array.stride;
    int e = 0;
    for (; e + samples <= count; e += samples) {
      Value square[samples];
      SV_UNROLL
      for (int s = 0; s < samples; ++s) {
        Stored stored;
        std::memcpy(&stored, from[s] + e, sizeof stored);
        square[s] = __builtin_convertvector(stored, Value);
      }
      transpose(square);
      SV_UNROLL
      for (int s = 0; s < samples; ++s)
        to[e + s] = Add ? to[e + s] + scale * square[s] : scale * square[s];
    }
    for (; e < count; ++e) {
      const Value value = scale * column(from, e, Each{});
      to[e] = Add ? to[e] + value : value;
    }
  }

  template <class T, class Stored>
  __attribute__((noinline)) void scatter(const Array& array, int count, const Value* from,
                                         Value scale) const {
    T* to[samples];
    for (int s = 0; s < samples; ++s) to[s] = static_cast<T*>(array.data) + row[s] * array.stride;
    int e = 0;
    for (; e + samples <= count; e += samples) {
      Value square[samples];
      SV_UNROLL
      for (int s = 0; s < samples; ++s) square[s] = scale * from[e + s];
      transpose(square);
      SV_UNROLL
      for (int s = 0; s < samples; ++s) {
        const Stored stored = __builtin_convertvector(square[s], Stored);
        std::memcpy(to[s] + e, &stored, sizeof stored);
      }
    }
    for (; e < count; ++e) {
      const Value value = scale * from[e];
      SV_UNROLL
      for (int s = 0; s < samples; ++s) to[s][e] = T(value[s]);
    }
  }
};

#endif

}  // namespace sv::SV_TARGET::gaussian
