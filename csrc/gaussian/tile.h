// How the Gaussian kernels move samples between tensors and a team's scratch memory.
//
// A tile is the samples that one team works on, and a Value holds one float64 for each of them.
// On CUDA that is one sample and a double. On CPU (gaussian/vector_tile.h) it is two SIMD
// registers of samples, so the same body runs vectorised across them, however small n is.
#pragma once

#include <cmath>

#include "common/team.h"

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

SV_HD double pick(bool condition, double yes, double no) { return condition ? yes : no; }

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

}  // namespace sv::SV_TARGET::gaussian
