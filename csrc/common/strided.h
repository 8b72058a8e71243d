// A tensor of three axes as the kernels receive it: an address and strides, in elements.
#pragma once

#include "common/team.h"

namespace sv {

template <class T>
struct Strided {
  const T* data;  // null for a tensor that was not given
  int64_t sample, row, column;

  SV_HD const T* at(int64_t b, int64_t i, int64_t k = 0) const {
    return data + b * sample + i * row + k * column;
  }
};

}  // namespace sv

// The four parameters of an exported function that make one Strided, and that Strided.
#define SV_STRIDED_PARAMETERS(x) const T *x, int64_t x##_sample, int64_t x##_row, int64_t x##_column
#define SV_STRIDED(x) ::sv::Strided<T>{x, x##_sample, x##_row, x##_column}
