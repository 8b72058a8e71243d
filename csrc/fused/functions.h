// The elementwise functions with their first two derivatives. At kinks they follow torch.
#pragma once

#include "fused/math.h"
#include "fused/steps.h"

namespace sv::SV_TARGET::fused {

using namespace fused_steps;

template <class T>
struct Derivatives {
  Vec<T> value, first, second;
};

// Both tails keep their relative accuracy.
template <class T>
SV_HD Derivatives<T> sigmoid(Vec<T> x) {
  const auto [decay, drop] = exponential<T>(-magnitude<T>(x));
  const Vec<T> larger = 1 / (1 + decay);
  const Vec<T> first = decay * larger * larger;
  return {x < 0 ? decay * larger : larger, first, first * larger * (x < 0 ? -drop : drop)};
}

template <class T>
SV_HD Derivatives<T> tanh(Vec<T> x) {
  const auto [decay, drop] = exponential<T>(-2 * magnitude<T>(x));
  const Vec<T> inverse = 1 / (1 + decay);
  const Vec<T> value = (x < 0 ? drop : -drop) * inverse;
  const Vec<T> first = 4 * decay * inverse * inverse;
  return {value, first, -2 * value * first};
}

template <class T>
SV_HD Derivatives<T> times_x(Vec<T> x, Derivatives<T> gate) {
  return {x * gate.value, gate.value + x * gate.first, 2 * gate.first + x * gate.second};
}

template <class T>
SV_HD Derivatives<T> elu(Vec<T> x, T alpha, T scale, T input_scale) {
  const Vec<T> zero{};
  constexpr T highest = sizeof(T) == 4 ? 88 : 709;
  const Vec<T> scaled = x * input_scale;
  const auto [exp, expm1] = exponential<T>(scaled > highest ? splat(highest) : scaled);
  const Vec<T> first = exp * (alpha * scale * input_scale);
  return {x > 0 ? x * scale : expm1 * (alpha * scale), x > 0 ? splat(scale) : first,
          x >= 0 ? zero : first * input_scale};
}

template <class T>
SV_HD Derivatives<T> gelu(Vec<T> x) {
  const Vec<T> bell = exponential<T>(x * x / -2).exp;
  const Vec<T> density = bell * T(0.39894228040143267794);
  return times_x<T>(x, {normal_cdf<T>(x, bell), density, -x * density});
}

template <class T>
SV_HD Derivatives<T> gelu_tanh(Vec<T> x) {
  constexpr T linear = 1.59576912160573071176, cubic = linear * T(0.044715);
  const Vec<T> z = clamp<T>(x, -30, 30);  // The gate is 0 or 1 long before.
  const Vec<T> slope = linear + 3 * cubic * z * z;
  const Derivatives<T> s = sigmoid<T>(z * (linear + cubic * z * z));
  return times_x<T>(
      x, {s.value, s.first * slope, s.second * slope * slope + s.first * (6 * cubic) * z});
}

template <class T>
SV_HD Derivatives<T> softplus(Vec<T> x, T beta, T threshold) {
  const Vec<T> zero{}, z = x * beta;
  const Vec<T> value = (z > 0 ? z : zero) + log1p_unit<T>(exponential<T>(-magnitude<T>(z)).exp);
  const Derivatives<T> s = sigmoid<T>(z);
  return {z > threshold ? x : value * (1 / beta), z > threshold ? splat<T>(1) : s.value,
          z >= threshold ? zero : s.first * beta};
}

// With w = exp(x) and q = w (w + 2), tanh(softplus(x)) = q / (q + 2).
template <class T>
SV_HD Derivatives<T> mish(Vec<T> x) {
  const Vec<T> w = exponential<T>(x > 40 ? splat<T>(40) : x).exp;
  const Vec<T> q = w * (w + 2), inverse = 1 / (q + 2), s = w / (1 + w);
  const Vec<T> gate = q * inverse;
  const Vec<T> first = x > 40 ? Vec<T>{} : 2 * inverse * (1 + gate) * s;
  return times_x<T>(x, {gate, first, first * (1 - s - 2 * gate * s)});
}

// x^power, given its value.
template <class T>
SV_HD Derivatives<T> power_of(Vec<T> value, Vec<T> inverse, T power) {
  const Vec<T> first = power * value * inverse;
  return {value, first, (power - 1) * first * inverse};
}

// Calls run(function) with the step's function, which takes a Vec<T> and gives its Derivatives.
template <class T, class Run>
SV_HD void with_function(const Step& step, const Run& run) {
  using V = Vec<T>;
  using D = Derivatives<T>;
  const T p = step.scalars[0], q = step.scalars[1], r = step.scalars[2];
  const V zero{}, one = splat<T>(1);
  switch (static_cast<Function>(step.first)) {
    case Function::kRelu:
      return run([=](V x) { return D{x <= 0 ? zero : x, x <= 0 ? zero : one, zero}; });
    case Function::kLeakyRelu:
      return run([=](V x) { return D{x > 0 ? x : x * p, x > 0 ? one : splat(p), zero}; });
    case Function::kHardtanh:
      return run([=](V x) { return D{clamp(x, p, q), (x <= p) | (x >= q) ? zero : one, zero}; });
    case Function::kElu:
      return run([=](V x) { return elu(x, p, q, r); });
    case Function::kTanh:
      return run([](V x) { return tanh<T>(x); });
    case Function::kSigmoid:
      return run([](V x) { return sigmoid<T>(x); });
    case Function::kSilu:
      return run([](V x) { return times_x<T>(x, sigmoid<T>(x)); });
    case Function::kGelu:
      return run([](V x) { return gelu<T>(x); });
    case Function::kGeluTanh:
      return run([](V x) { return gelu_tanh<T>(x); });
    case Function::kSoftplus:
      return run([=](V x) { return softplus(x, p, q); });
    case Function::kMish:
      return run([](V x) { return mish<T>(x); });
    case Function::kExp:
      return run([](V x) { return D{full_exp<T>(x), full_exp<T>(x), full_exp<T>(x)}; });
    case Function::kLog:
      return run([](V x) { return D{logarithm<T>(x), 1 / x, -(1 / x) * (1 / x)}; });
    case Function::kSin:
      return run([](V x) {
        const V value = sine<T>(x);
        return D{value, cosine<T>(x), -value};
      });
    case Function::kCos:
      return run([](V x) {
        const V value = cosine<T>(x);
        return D{value, -sine<T>(x), -value};
      });
    case Function::kSqrt:
      return run([](V x) {
        const V root = square_root<T>(x), first = T(0.5) / root;
        return D{root, first, first / (-2 * x)};
      });
    case Function::kRsqrt:
      return run([](V x) { return power_of<T>(1 / square_root<T>(x), 1 / x, -0.5); });
    case Function::kReciprocal:
      return run([](V x) { return power_of<T>(1 / x, 1 / x, -1); });
    case Function::kSquare:
      return run([=](V x) { return D{x * x, 2 * x, 2 * one}; });
  }
}

}  // namespace sv::SV_TARGET::fused
