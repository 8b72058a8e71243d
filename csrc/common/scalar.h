// A vector of one number: what code that is written for simd.h needs in order to run on a GPU.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/team.h"

namespace sv::SV_TARGET {

template <class T>
using Vec = T;

template <class T>
SV_HD T splat(T value) { return value; }

template <class T, class Function>
SV_HD T lanewise(T x, Function function) { return function(x); }

template <class T>
SV_HD T shift_bits(T x, int places) {
  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits;
  memcpy(&bits, &x, sizeof x);
  bits <<= places;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace sv::SV_TARGET
