// Transcendental functions on whole vectors, which on a GPU hold one number. NaN passes through.
#pragma once

#include <cmath>

#if defined(__CUDACC__) || defined(SV_SCALAR)
#include "common/scalar.h"
#else
#include "common/simd.h"
#endif

namespace sv::SV_TARGET::fused {

template <class T>
SV_HD Vec<T> clamp(Vec<T> x, T low, T high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

template <class T>
SV_HD Vec<T> magnitude(Vec<T> x) {
  return x < 0 ? -x : x;
}

#define SV_LANEWISE(name, function)                                \
  template <class T>                                               \
  SV_HD Vec<T> name(Vec<T> x) {                                    \
    return lanewise<T>(x, [](T value) { return function(value); }); \
  }
SV_LANEWISE(logarithm, std::log)
SV_LANEWISE(sine, std::sin)
SV_LANEWISE(cosine, std::cos)
SV_LANEWISE(square_root, std::sqrt)
#undef SV_LANEWISE

constexpr double inverse_factorial(int k) { return k ? inverse_factorial(k - 1) / k : 1.0; }

// The sum of r^(k - K) / k! over K <= k <= Last.
template <class T, int K, int Last>
SV_HD Vec<T> exp_series(Vec<T> r) {
  constexpr T term = inverse_factorial(K);
  if constexpr (K == Last) {
    return splat(term);
  } else {
    return exp_series<T, K + 1, Last>(r) * r + term;
  }
}

template <class T>
struct Exponential {
  Vec<T> exp, expm1;
};

// With x = n log 2 + r and |r| <= log(2) / 2, the series for exp(r) is exact to rounding.
// Underflows to 0. The largest x is 88.3 in float32 and 709.4 in float64.
template <class T>
SV_HD Exponential<T> exponential(Vec<T> x) {
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023;
  // Adding this leaves n, rounded and biased, in the low bits.
  constexpr T rounder = T(3ULL << (mantissa - 1)) + bias;
  constexpr T log2_high = 0.693359375, log2_low = -2.12194440054690582768e-4;
  constexpr T lowest = single ? -88.0 : -709.0;

  x = x < lowest ? splat(lowest) : x;
  const Vec<T> shifted = x * T(1.44269504088896340736) + rounder;
  const Vec<T> n = shifted - rounder;
  const Vec<T> r = x - n * log2_high - n * log2_low;
  const Vec<T> power = shift_bits<T>(shifted, mantissa);
  const Vec<T> excess = exp_series<T, 1, single ? 7 : 13>(r) * r;
  return {power * excess + power, power * excess + (power - 1)};
}

// exp(x) for any x, overflowing to infinity where it should.
template <class T>
SV_HD Vec<T> full_exp(Vec<T> x) {
  constexpr T highest = sizeof(T) == 4 ? 90 : 711;
  const Vec<T> root = exponential<T>((x > highest ? splat(highest) : x) / 2).exp;
  return root * root;
}

// log(1 + x) for 0 <= x <= 1, as 2 atanh(x / (2 + x)).
template <class T>
SV_HD Vec<T> log1p_unit(Vec<T> x) {
  const Vec<T> s = x / (x + 2);
  Vec<T> sum{};
  SV_UNROLL
  for (int k = sizeof(T) == 4 ? 13 : 31; k > 0; k -= 2) sum = sum * (s * s) + T(2) / k;
  return sum * s;
}

// The normal distribution function, given bell = exp(-x^2 / 2).
template <class T>
SV_HD Vec<T> normal_cdf(Vec<T> x, Vec<T> bell) {
  constexpr T root_half = 0.70710678118654752440;
  if constexpr (sizeof(T) == 8) {
    return lanewise<T>(-x * root_half, [](T z) { return std::erfc(z); }) / 2;
  } else {
    // erfc(z) = exp(-z^2) t p(t - 1/2) with t = 1 / (1 + z/2). p is a least-squares fit whose
    // relative error is 5e-8 wherever exp(-z^2) does not underflow.
    constexpr T p[] = {-0.0602456831f, 0.0491127809f, 0.095482883f, -0.103161468f, -0.17187043f,
                       0.145750448f,   0.558939098f,  0.687160829f, 0.510791373f};
    const Vec<T> t = 1 / (1 + magnitude<T>(x) * (root_half / 2));
    Vec<T> sum{};
    SV_UNROLL
    for (const T coefficient : p) sum = sum * (t - T(0.5)) + coefficient;
    const Vec<T> tail = bell * t * sum / 2;
    return x < 0 ? tail : 1 - tail;
  }
}

}  // namespace sv::SV_TARGET::fused
