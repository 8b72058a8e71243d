// The widest vector of the instruction set being compiled, through the compiler's vector types.
#pragma once

#include <type_traits>

#include "team.h"

namespace sv::SV_TARGET::dense {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
  typedef T unaligned __attribute__((vector_size(Bytes), aligned(sizeof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Bits = Vec<Integer<T>>;
template <class T>
constexpr int kWidth = kVectorBytes / sizeof(T);

template <class T>
SV_HD Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
SV_HD void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

template <class T>
SV_HD Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, ...
template <class T>
SV_HD Bits<T> positions() {
  Bits<T> position{};
  for (int i = 0; i < kWidth<T>; ++i) position[i] = i;
  return position;
}

// As many elements as a vector of doubles holds, widened.
template <class T>
SV_HD Vec<double> load_wide(const T* from) {
  using Narrow = typename VectorOf<T, kWidth<double> * sizeof(T)>::unaligned;
  return __builtin_convertvector(*reinterpret_cast<const Narrow*>(from), Vec<double>);
}

}  // namespace sv::SV_TARGET::dense
