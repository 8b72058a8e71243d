// The widest vector of the instruction set being compiled, through the compiler's vector types.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/team.h"

namespace sv::SV_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
constexpr int kWidth = kVectorBytes / sizeof(T);
template <class T, int Lanes = kWidth<T>>
using Vec = typename VectorOf<T, Lanes>::type;
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Bits = Vec<Integer<T>>;

template <class T, int Lanes = kWidth<T>>
SV_HD Vec<T, Lanes> load(const T* from) {
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T, int Lanes = kWidth<T>>
SV_HD void store(T* to, Vec<T, Lanes> value) {
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class T>
SV_HD Vec<T> splat(T value) { return value - Vec<T>{}; }

template <class T, class Function>
SV_HD Vec<T> lanewise(Vec<T> x, Function function) {
  for (int i = 0; i < kWidth<T>; ++i) x[i] = function(x[i]);
  return x;
}

// Shifts the bits of each number to the left.
template <class T>
SV_HD Vec<T> shift_bits(Vec<T> x, int places) {
  return (Vec<T>)((Vec<std::make_unsigned_t<Integer<T>>>)x << places);
}

// Stops the compiler from loading a value again for each use, which would crowd the load ports.
template <class V>
SV_HD void keep_in_register([[maybe_unused]] V& value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
}

// True in the first `count` lanes.
template <class T>
SV_HD Bits<T> first_lanes(int64_t count) {
  Bits<T> lane{};
  for (int i = 0; i < kWidth<T>; ++i) lane[i] = i;
  return lane < static_cast<Integer<T>>(smaller(count, kWidth<T>));
}

// The first `count` values, at most a vector's worth, then zeros. Nothing past them is read.
template <class T>
SV_HD Vec<T> load_first(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(first_lanes<T>(count)));
  else return _mm256_maskload_pd(from, __m256i(first_lanes<T>(count)));
#else
  Vec<T> value{};
  SV_UNROLL
  for (int i = 0; i < kWidth<T>; ++i) value[i] = i < count ? from[i] : T(0);
  return value;
#endif
}

template <class T>
SV_HD void store_first(T* to, Vec<T> value, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  else _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  if (count == kWidth<T>) return store(to, value);
  SV_UNROLL
  for (int i = 0; i < kWidth<T>; ++i)
    if (i < count) to[i] = value[i];
#endif
}

// As load_first and store_first, for a vector of doubles that memory holds as T.
template <class T>
SV_HD Vec<double> load_widened(const T* from, int count) {
  constexpr int W = kWidth<double>;
  if constexpr (sizeof(T) == 8) {
    return load_first(from, count);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, _mm256_maskz_loadu_ps((1u << count) - 1, from));
#elif defined(__AVX2__)
    const __m128i wanted = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 1, 2, 3));
    return _mm256_cvtps_pd(count == W ? _mm_loadu_ps(from) : _mm_maskload_ps(from, wanted));
#else
    return Vec<double>{from[0], count == W ? from[1] : 0};
#endif
  }
}

template <class To, class T>
SV_HD Vec<To> load_as(const T* from, int count) {
  if (std::is_same_v<To, T> && count == kWidth<T>) return load(reinterpret_cast<const To*>(from));
  if constexpr (sizeof(To) == 8) return load_widened(from, count);
  else return load_first(from, count);
}

template <class T>
SV_HD void store_narrowed(T* to, Vec<double> value, int count) {
  if constexpr (sizeof(T) == 8) {
    store_first(to, value, count);
  } else {
#if defined(__AVX512F__)
    _mm256_mask_storeu_ps(to, (1u << count) - 1, _mm512_maskz_cvtpd_ps(0xff, value));
#else
    const auto narrow = __builtin_convertvector(value, Vec<float, kWidth<double>>);
    if (count == kWidth<double>) return store<float, kWidth<double>>(to, narrow);
    SV_UNROLL
    for (int i = 0; i < kWidth<double> - 1; ++i)
      if (i < count) to[i] = narrow[i];
#endif
  }
}

// Of every two neighbouring groups of S lanes, the first (or second) of `a`, then that of `b`.
template <class T, int S, bool kSecond, std::size_t... I>
SV_HD Vec<T> interleave(Vec<T> a, Vec<T> b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (I + (I & S ? kWidth<T> - S : 0) + kSecond * S)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{(I + (I & S ? kWidth<T> - S : 0) + kSecond * S)...});
#endif
}

template <class T, int S>
SV_HD void exchange(Vec<T>& a, Vec<T>& b) {
  constexpr auto lanes = std::make_index_sequence<kWidth<T>>{};
  const Vec<T> first = interleave<T, S, false>(a, b, lanes);
  b = interleave<T, S, true>(a, b, lanes);
  a = first;
}

// Transposes a square of kWidth<T> vectors in place.
template <class T, int S = 1>
SV_HD void transpose(Vec<T>* rows) {
  if constexpr (S < kWidth<T>) {
    SV_UNROLL
    for (int i = 0; i < kWidth<T>; ++i)
      if (!(i & S)) exchange<T, S>(rows[i], rows[i + S]);
    transpose<T, 2 * S>(rows);
  }
}

// Lane i of the result is the sum of all lanes of rows[i], for i < Count. Overwrites `rows`.
template <class T, int Count, int S = 1>
SV_HD Vec<T> sum_rows(Vec<T>* rows) {
  if constexpr (S == kWidth<T>) {
    return rows[0];
  } else {
    SV_UNROLL
    for (int i = 0; i < Count; i += 2 * S) {
      Vec<T> other = rows[i + S < Count ? i + S : i];
      exchange<T, S>(rows[i], other);
      rows[i] += other;
    }
    return sum_rows<T, Count, 2 * S>(rows);
  }
}

// sums[i] is the sum of all lanes of rows[i], for any Count. `sums` holds whole vectors.
template <class T, int Count>
SV_HD void store_sums(T* sums, Vec<T>* rows) {
  constexpr int W = kWidth<T>;
  store(sums, sum_rows<T, (Count < W ? Count : W)>(rows));
  if constexpr (Count > W) store_sums<T, Count - W>(sums + W, rows + W);
}

// Calls run(std::integral_constant<int, count>), for a count from 1 to Most.
template <int Most, class Run>
SV_HD void with_constant(int64_t count, const Run& run) {
  if (Most == 1 || count == Most) run(std::integral_constant<int, Most>{});
  else if constexpr (Most > 1) with_constant<Most - 1>(count, run);
}

}  // namespace sv::SV_TARGET
