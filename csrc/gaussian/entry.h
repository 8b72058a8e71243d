// The Gaussian kernels' entry points, for any launcher. A Launcher has a `Tile`, and
//
//   static void tiles(body, problem)   runs the body on every tile of the problem
//   static void once(body)             runs it on one team
//
// An input crosses from Python as the three fields of an Array. Outputs are contiguous.
#pragma once

#include <stdexcept>

#include "gaussian/gaussian.h"

// The three parameters of an exported function that make one Array, and that Array.
#define SV_ARRAY_PARAMETERS(x) void *x, int64_t x##_stride, bool x##_wide
#define SV_ARRAY(x) Array{x, x##_stride, x##_wide}

#define SV_GAUSSIAN_PARAMETERS                                                                     \
  int64_t batch, int n, int r, bool whole, SV_ARRAY_PARAMETERS(mean), SV_ARRAY_PARAMETERS(target), \
      SV_ARRAY_PARAMETERS(covariance), SV_ARRAY_PARAMETERS(k1), SV_ARRAY_PARAMETERS(jacobian),     \
      SV_ARRAY_PARAMETERS(k2), SV_ARRAY_PARAMETERS(hessian), SV_ARRAY_PARAMETERS(factor)
#define SV_GAUSSIAN_PROBLEM                                                         \
  checked({{SV_ARRAY(mean), SV_ARRAY(target), SV_ARRAY(covariance), SV_ARRAY(k1),   \
            SV_ARRAY(jacobian), SV_ARRAY(k2), SV_ARRAY(hessian), SV_ARRAY(factor)}, \
           batch, n, r, whole})

namespace sv::SV_TARGET::gaussian {

inline Problem checked(const Problem& in) {
  if (!in.k1 != !in.jacobian_gram || !in.k2 != !in.hessian_gram)
    throw std::invalid_argument("a Gram matrix and its coefficient must be given together.");
  return in;
}

// For kCmaeSum and kCmaeMean, `out` gets the result and `second` is room for one number per sample.
template <class Launcher>
void forward(SV_GAUSSIAN_PARAMETERS, int op, int group_size, void* out, void* second) {
  const Problem problem = SV_GAUSSIAN_PROBLEM;
  const bool reduces = op == kCmaeSum || op == kCmaeMean, wide = problem.mean.wide;
  Array first{reduces ? second : out, 1, wide};
  if (op == kCholesky || op == kAssemble) first = {out, n * n, true};
  if (op == kCondition) first.stride = n;
  if (op == kConditionalErrors) first.stride = n / group_size;
  Launcher::tiles(Forward<typename Launcher::Tile>{problem, op, group_size, first, {second, n * n}},
                  problem);
  if (reduces) Launcher::once(Total{first, {out, 0, wide}, batch, op == kCmaeMean});
}

// Each gradient has the dtype of its input.
template <class Launcher>
void backward(SV_GAUSSIAN_PARAMETERS, SV_ARRAY_PARAMETERS(upstream), void* d_mean,
              void* d_target, void* d_covariance, void* d_k1, void* d_jacobian, void* d_k2,
              void* d_hessian, void* d_factor) {
  const Problem in = SV_GAUSSIAN_PROBLEM;
  const Tensors grads{{d_mean, n, in.mean.wide},
                      {d_target, n, in.target.wide},
                      {d_covariance, n * n, in.covariance.wide},
                      {d_k1, 1, in.k1.wide},
                      {d_jacobian, n * n, in.jacobian_gram.wide},
                      {d_k2, 1, in.k2.wide},
                      {d_hessian, n * n, in.hessian_gram.wide},
                      {d_factor, n * r, in.factor.wide}};
  Launcher::tiles(Backward<typename Launcher::Tile>{in, SV_ARRAY(upstream), grads}, in);
}

}  // namespace sv::SV_TARGET::gaussian
