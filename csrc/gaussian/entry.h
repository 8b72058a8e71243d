// The Gaussian kernels' entry points, for any launcher. A Launcher has a `Tile`, and
//
//   static void tiles(body, problem)   runs the body on every tile of the problem
//   static void once(body)             runs it on one team
//
// An input crosses from Python as its address and its layout: twice its stride between samples,
// plus 1 for float64. Outputs are contiguous.
#pragma once

#include <vector>

#include "gaussian/gaussian.h"

#define SV_GAUSSIAN_PARAMETERS                                                                  \
  int64_t batch, int n, int r, bool whole, void *mean, int64_t mean_layout, void *target,       \
      int64_t target_layout, void *covariance, int64_t covariance_layout, void *k1,             \
      int64_t k1_layout, void *jacobian, int64_t jacobian_layout, void *k2, int64_t k2_layout,  \
      void *hessian, int64_t hessian_layout, void *factor, int64_t factor_layout
#define SV_GAUSSIAN_PROBLEM                                                                     \
  Problem {                                                                                     \
    {input(mean, mean_layout),   input(target, target_layout),                                  \
     input(covariance, covariance_layout),                                                      \
     input(k1, k1_layout),       input(jacobian, jacobian_layout),                              \
     input(k2, k2_layout),       input(hessian, hessian_layout),                                \
     input(factor, factor_layout)},                                                             \
        batch, n, r, whole                                                                      \
  }

namespace sv::SV_TARGET::gaussian {

inline Array input(void* data, int64_t layout) { return {data, layout >> 1, bool(layout & 1)}; }

// Returns whether a sample failed, which only the CPU knows. For kCmaeSum and kCmaeMean, `out`
// gets the result and `second` is room for one number per sample. The CPU needs to be given none.
template <class Launcher>
int forward(SV_GAUSSIAN_PARAMETERS, int op, int group_size, void* out, void* second) {
  const Problem problem = SV_GAUSSIAN_PROBLEM;
  const bool reduces = op == kCmaeSum || op == kCmaeMean, wide = problem.mean.wide;
  std::vector<double> room(reduces && !second ? batch : 0);
  if (!room.empty()) second = room.data();
  Array first{reduces ? second : out, 1, wide};
  if (op == kCholesky || op == kAssemble) first = {out, n * n, true};
  if (op == kCondition) first.stride = n;
  if (op == kConditionalErrors) first.stride = n / group_size;
  int failed = 0;
  Launcher::tiles(
      Forward<typename Launcher::Tile>{problem, op, group_size, first, {second, n * n}, &failed},
      problem);
  if (reduces) Launcher::once(Total{first, {out, 0, wide}, batch, op == kCmaeMean});
  return failed;
}

// Each gradient has the dtype of its input.
template <class Launcher>
void backward(SV_GAUSSIAN_PARAMETERS, void* upstream, int64_t upstream_layout, void* d_mean,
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
  Launcher::tiles(Backward<typename Launcher::Tile>{in, input(upstream, upstream_layout), grads},
                  in);
}

}  // namespace sv::SV_TARGET::gaussian
