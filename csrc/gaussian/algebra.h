// The linear algebra of one tile of Gaussians, in float64 and in the team's scratch memory.
//
// Lanes share the rows of a matrix. An unobserved target has its row and column of Σ replaced by
// the identity's, which marginalises it exactly and makes every sample take the same steps.
// Sums run in a fixed order, so reruns agree bit for bit.
#pragma once

#include <limits>

#include "gaussian/tile.h"

namespace sv::SV_TARGET::gaussian {

// As in kernels/_gaussian/twin.py.
constexpr double kAsymmetry = 1e-2, kEpsilon = 0x1p-52, kLog2Pi = 1.8378770664093454836;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Σ = covariance + k1·jacobian_gram + k2·hessian_gram + factor·factorᵀ, without what is null.
struct Tensors {
  Array mean, target, covariance, k1, jacobian_gram, k2, hessian_gram, factor;
};

struct Problem : Tensors {
  int64_t batch;
  int n, r;    // the factor is n × r
  bool whole;  // all of Σ must be positive definite, not only its observed block
};

template <class Tile>
size_t scratch_bytes(int n, int r) {
  const size_t values = (n + 1) * Tile::pitch(n) + n * Tile::pitch(int(larger(n, r))) + 5 * n;
  return values * sizeof(typename Tile::Value);
}

template <class Tile, class Team>
struct Algebra {
  using Value = typename Tile::Value;

  const Problem& in;
  const Team& team;
  const Tile tile;
  const int n, p, q;  // p and q are the pitches of matrices with n and with r columns
  // 2n + 1 rows in a run. `sigma` keeps Σ on and above its diagonal and gets the factor L below
  // it. `white` holds the residual, and then L⁻¹ times it. `work` is a second matrix.
  Value *const sigma, *const white, *const work;
  Value *const mean, *const target, *const seen;  // `seen` is 1 or 0
  Value* const inverse;                           // 1 / L_ii
  Value* const pull;                              // Σ⁻¹ times the residual
  Value observed{};                               // how many targets are seen
  Value spoil{};                                  // 0, or NaN for a sample that has failed

  SV_HD Algebra(const Problem& problem, const Team& team, int64_t item, void* scratch)
      : in(problem), team(team), tile(item, problem.batch), n(problem.n), p(Tile::pitch(n)),
        q(Tile::pitch(problem.r)), sigma(static_cast<Value*>(scratch)), white(sigma + n * p),
        work(white + p), mean(work + n * larger(p, q)), target(mean + n), seen(target + n),
        inverse(seen + n), pull(inverse + n) {}

  static SV_HD Value all(double x) { return Value{} + x; }
  static SV_HD Value magnitude(Value x) { return pick(x < 0, -x, x); }
  static SV_HD Value dot(const Value* a, const Value* b, int begin, int end) {
    Value sum{};
    for (int k = begin; k < end; ++k) sum += a[k] * b[k];
    return sum;
  }

  template <class Visit>
  SV_HD void each(int begin, int end, const Visit& visit) const {
    for (int i = begin + team.lane; i < end; i += team.lanes) visit(i);
  }

  // sink(i, Σ_k matrix[i][k]·vector[k·step]) for rows i in [first, last) and k in [begin, end).
  // With Upper, the matrix is upper triangular and k starts at the diagonal. Lanes take rows as
  // they do in `each`.
  template <bool Upper = false, class Sink>
  SV_HD void products(const Value* matrix, int pitch, int first, int last, const Value* vector,
                      int step, int begin, int end, const Sink& sink) const {
    constexpr int kBlock = Tile::block;
    if constexpr (kBlock > 1) {
      for (; first + kBlock <= last; first += kBlock) {
        const Value* rows = matrix + first * pitch;
        Value sums[kBlock] = {};
        for (int k = Upper ? first : begin; k < end; ++k) {
          SV_UNROLL
          for (int b = 0; b < kBlock; ++b) sums[b] += rows[b * pitch + k] * vector[k * step];
        }
        SV_UNROLL
        for (int b = 0; b < kBlock; ++b) sink(first + b, sums[b]);
      }
    }
    each(first, last, [&](int i) {
      Value sum{};
      for (int k = Upper ? i : begin; k < end; ++k) sum += matrix[i * pitch + k] * vector[k * step];
      sink(i, sum);
    });
  }

  SV_HD void read(const Array& array, int rows, int columns, Value* to) const {
    tile.template read<false>(team, array, rows, columns, to, all(1));
  }
  SV_HD void write(const Array& array, int rows, int columns, const Value* from,
                   Value scale) const {
    if (array) tile.write(team, array, rows, columns, from, scale);
  }

  // Fills all of `sigma`.
  SV_HD void assemble() {
    if (in.covariance) {
      read(in.covariance, n, n, sigma);
    } else {
      each(0, n * p, [&](int e) { sigma[e] = Value{}; });
      team.sync();
    }
    if (in.k1) tile.template read<true>(team, in.jacobian_gram, n, n, sigma, tile.get(in.k1));
    if (in.k2) tile.template read<true>(team, in.hessian_gram, n, n, sigma, tile.get(in.k2));
    if (in.factor) {
      read(in.factor, n, in.r, work);
      team.sync();
      for (int j = 0; j < n; ++j)
        products(work, q, j, n, work + j * q, 1, 0, in.r, [&](int i, Value sum) {
          sigma[i * p + j] += sum;
          if (i != j) sigma[j * p + i] += sum;
        });
    }
    team.sync();
  }

  // Reads everything, and checks all that can be checked without the observed block's factor.
  SV_HD void load() {
    read(in.mean, 1, n, mean);
    read(in.target, 1, n, target);
    assemble();
    Value count{}, faults{};
    each(0, n, [&](int i) {
      const auto present = target[i] == target[i];
      seen[i] = pick(present, all(1), all(0));
      count += seen[i];
      white[i] = pick(present, target[i] - mean[i], all(0));
      faults += (white[i] - white[i]) + (mean[i] - mean[i]);
    });
    for (int i = 0; i < n; ++i) {
      const Value allowed = kAsymmetry * kAsymmetry * sigma[i * p + i];
      each(0, i + 1, [&](int j) {
        const Value lower = sigma[i * p + j], upper = sigma[j * p + i], gap = lower - upper;
        faults = pick(gap * gap <= magnitude(allowed * sigma[j * p + j]), faults, all(kNaN));
        if (j < i) sigma[j * p + i] = 0.5 * (lower + upper);
      });
    }
    observed = team.sum(count);
    spoil = team.sum(faults);
    team.sync();
    if (in.whole && Tile::any(observed - double(n))) factorise<false>(n);
  }

  // Cholesky by columns. Rows from n up to `rows` are right-hand sides, and get multiplied by L⁻¹.
  // Every lane works out the pivot for itself, which leaves one barrier per column.
  template <bool Masked = true>
  SV_HD void factorise(int rows) {
    for (int j = 0; j < n; ++j) {
      const Value* row = sigma + j * p;
      const Value keep = Masked ? seen[j] : all(1);
      const Value variance = pick(keep != 0, row[j], all(1));
      const Value pivot = variance - dot(row, row, 0, j);
      spoil = pick(pivot > n * kEpsilon * magnitude(variance), spoil, all(kNaN));
      const Value scale = 1 / Tile::root(pivot);
      if (team.lane == 0) inverse[j] = scale;
      products(sigma, p, j + 1, rows, row, 1, 0, j, [&](int i, Value sum) {
        const Value entry = i >= n ? sigma[i * p + j] : Masked ? row[i] * keep * seen[i] : row[i];
        sigma[i * p + j] = (entry - sum) * scale;
      });
      team.sync();
    }
  }

  SV_HD Value squared_distance() const {
    Value sum{};
    each(0, n, [&](int i) { sum += white[i] * white[i]; });
    return team.sum(sum) + spoil;
  }

  SV_HD Value log_prob() const {
    const Value log_scale = team.sum(Tile::log_product(inverse, team.lane, n, team.lanes));
    return log_scale - 0.5 * (squared_distance() + kLog2Pi * observed);
  }

  // Sets `work` to U = L⁻ᵀ, so that Σ⁻¹ = UUᵀ, and `pull`. A row of U depends on no other row.
  SV_HD void invert() {
    each(0, n, [&](int j) {
      for (int k = int(larger(0, j - Tile::block + 1)); k < j; ++k) work[j * p + k] = Value{};
      work[j * p + j] = inverse[j];
    });
    for (int i = 1; i < n; ++i) {
      const Value scale = -inverse[i];
      products<true>(work, p, 0, i, sigma + i * p, 1, 0, i,
                     [&](int j, Value sum) { work[j * p + i] = scale * sum; });
    }
    products<true>(work, p, 0, n, white, 1, 0, n, [&](int j, Value sum) { pull[j] = sum; });
    team.sync();
  }

  // ‖Λ_gg⁻¹(Λr)_g‖ for the `size` targets from `first`, by one lane, after `invert`. It works in
  // their block of `sigma` and their part of `pull`.
  SV_HD Value group_error(int first, int size) {
    const int last = first + size;
    for (int i = first; i < last; ++i)
      for (int j = first; j <= i; ++j) sigma[i * p + j] = dot(work + i * p, work + j * p, i, n);
    if (size == 1) return magnitude(pull[first] / sigma[first * p + first]);
    for (int k = last - 1; k > first; --k)
      for (int i = first; i < k; ++i) {
        const Value ratio = sigma[k * p + i] / sigma[k * p + k];
        for (int j = first; j <= i; ++j) sigma[i * p + j] -= ratio * sigma[k * p + j];
        pull[i] -= ratio * pull[k];
      }
    for (int i = first; i < last; ++i)
      pull[i] = (pull[i] - dot(sigma + i * p, pull, first, i)) / sigma[i * p + i];
    return Tile::root(dot(pull, pull, first, last));
  }

  // Leaves the conditional mean in `mean` and the conditional covariance in `sigma`, after `load`.
  SV_HD void condition() {
    for (int i = 0; i < n; ++i)
      each(0, n, [&](int j) { work[i * p + j] = seen[j] * sigma[j < i ? j * p + i : i * p + j]; });
    team.sync();
    factorise(2 * n + 1);
    products(work, p, 0, n, white, 1, 0, n,
             [&](int i, Value sum) { mean[i] = pick(seen[i] != 0, target[i], mean[i] + sum); });
    for (int j = 0; j < n; ++j)
      products(work, p, j, n, work + j * p, 1, 0, n, [&](int i, Value sum) {
        const Value rest = pick(seen[i] + seen[j] != 0, all(0), sigma[j * p + i] - sum);
        sigma[i * p + j] = sigma[j * p + i] = rest;
      });
    team.sync();
  }
};

}  // namespace sv::SV_TARGET::gaussian
