// The Gaussian kernels. One team owns one tile of samples (gaussian/tile.h).
//
// It reads the mean, the target and the parts of Σ once, sums Σ in float64, factorises it in
// scratch memory and writes only the result. The backward pass factorises again, which costs less
// than storing and reloading the factor. A sample that fails comes out as NaN.
#pragma once

#include "gaussian/algebra.h"

namespace sv::SV_TARGET::gaussian {

// The order is that of OPS in kernels/_gaussian/launch.py.
enum Op {
  kLogProb,
  kMahalanobis,
  kCholesky,
  kAssemble,
  kCondition,
  kConditionalErrors,
  kCmaeRows,
  kCmaeSum,
  kCmaeMean,
};

constexpr double kEmptyRow = -1;  // tells Total of a row with nothing observed

template <class Tile>
struct Forward {
  using Value = typename Tile::Value;
  Problem problem;
  int op, group_size;
  Array out, second;  // `second` is the covariance of kCondition

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void* scratch) const {
    Algebra<Tile, Team> g(problem, team, item, scratch);
    const int n = g.n;
    if (op == kAssemble) {
      g.assemble();
      return g.write(out, n, n, g.sigma, g.all(1));
    }
    g.load();
    if (op == kCondition) {
      g.condition();
      g.write(out, 1, n, g.mean, 1 + g.spoil);
      g.write(second, n, n, g.sigma, 1 + g.spoil);
    } else {
      g.factorise(n + 1);
      if (op == kLogProb) put(g, g.log_prob());
      else if (op == kMahalanobis) put(g, Tile::root(g.squared_distance()));
      else if (op == kCholesky) write_factor(g);
      else write_errors(g);
    }
  }

  template <class G>
  SV_HD void put(const G& g, Value value) const {
    if (g.team.lane == 0) g.tile.set(out, value);
  }

  template <class G>
  SV_HD void write_factor(G& g) const {
    g.each(0, g.n, [&](int i) {
      g.sigma[i * g.p + i] = 1 / g.inverse[i];
      for (int j = i + 1; j < g.n; ++j) g.sigma[i * g.p + j] = Value{};
    });
    g.team.sync();
    g.write(out, g.n, g.n, g.sigma, 1 + g.spoil);
  }

  template <class G>
  SV_HD void write_errors(G& g) const {
    g.invert();
    Value* errors = g.mean;
    Value total{}, count{};
    const int groups = g.n / group_size;
    g.each(0, groups, [&](int group) {
      const int first = group * group_size;
      const auto present = g.dot(g.seen, g.seen, first, first + group_size) != 0;
      const Value error = g.group_error(first, group_size);
      errors[group] = pick(present, error, g.all(kNaN));
      total += pick(present, error, g.all(0));
      count += pick(present, g.all(1), g.all(0));
    });
    // Each lane writes out the errors that it made.
    if (op == kConditionalErrors) return g.write(out, 1, groups, errors, 1 + g.spoil);
    total = g.team.sum(total), count = g.team.sum(count);
    const Value nothing = g.all(op == kCmaeRows ? kNaN : kEmptyRow);
    put(g, pick(count != 0, total / count, nothing) + g.spoil);
  }
};

// The sum or the mean of the rows' CMAE, by one team.
struct Total {
  Array rows, out;
  int64_t batch;
  bool average;

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t, void*) const {
    double total = 0, count = 0;
    for (int64_t row = team.lane; row < batch; row += team.lanes) {
      const double value = rows.get(row, 0);
      if (value != kEmptyRow) total += value, count += 1;
    }
    total = team.sum(total), count = team.sum(count);
    if (team.lane == 0) out.set(0, 0, average ? total / count : total);
  }
};

// The gradients of log_prob. With α = Σ⁻¹r, that of Σ is G = (ααᵀ - Σ⁻¹) / 2 on the observed block.
template <class Tile>
struct Backward {
  using Value = typename Tile::Value;
  Problem problem;
  Array upstream;
  Tensors grads;  // null where none is wanted

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void* scratch) const {
    Algebra<Tile, Team> g(problem, team, item, scratch);
    const int n = g.n, p = g.p;
    g.load();
    g.factorise(n + 1);
    g.invert();
    const Value scale = g.tile.get(upstream) + g.spoil;
    g.write(grads.mean, 1, n, g.pull, scale);
    g.write(grads.target, 1, n, g.pull, -scale);
    for (int i = 0; i < n; ++i) {
      const Value half = 0.5 * scale * g.seen[i], pull = g.pull[i];
      g.products(g.work, p, 0, i + 1, g.work + i * p, 1, i, n, [&](int j, Value sum) {
        g.sigma[i * p + j] = g.sigma[j * p + i] = half * g.seen[j] * (pull * g.pull[j] - sum);
      });
    }
    team.sync();
    g.write(grads.covariance, n, n, g.sigma, g.all(1));
    term(g, problem.k1, problem.jacobian_gram, grads.k1, grads.jacobian_gram);
    term(g, problem.k2, problem.hessian_gram, grads.k2, grads.hessian_gram);
    if (grads.factor) factor(g);
  }

  template <class G>
  static SV_HD void term(G& g, const Array& k, const Array& gram, const Array& k_grad,
                         const Array& gram_grad) {
    if (gram_grad) g.write(gram_grad, g.n, g.n, g.sigma, g.tile.get(k));
    if (!k_grad) return;
    g.read(gram, g.n, g.n, g.work);
    g.team.sync();
    Value sum{};
    g.each(0, g.n, [&](int i) { sum += g.dot(g.sigma + i * g.p, g.work + i * g.p, 0, g.n); });
    sum = g.team.sum(sum);
    if (g.team.lane == 0) g.tile.set(k_grad, sum);
    g.team.sync();
  }

  // 2·G·factor, which replaces the factor in `work` column by column.
  template <class G>
  SV_HD void factor(G& g) const {
    Value* column = g.mean;
    g.read(problem.factor, g.n, problem.r, g.work);
    g.team.sync();
    for (int c = 0; c < problem.r; ++c) {
      g.products(g.sigma, g.p, 0, g.n, g.work + c, g.q, 0, g.n,
                 [&](int i, Value sum) { column[i] = sum; });
      g.team.sync();
      g.each(0, g.n, [&](int i) { g.work[i * g.q + c] = column[i]; });
    }
    g.team.sync();
    g.write(grads.factor, g.n, problem.r, g.work, g.all(2));
  }
};

}  // namespace sv::SV_TARGET::gaussian
