// Gram matrices and their gradients on the CPU. A thread owns whole samples.
//
// Long rows are packed a chunk at a time and multiplied in square tiles of dot products, the upper
// triangle only. Chunks add up in float64, and within one the products have the precision of the
// result, which for float32 doubles their rate.
//
// Short rows are transposed instead, so that vectors run along a row of the result and no lanes
// need summing. That is done in float64.
#include "gram/gram.h"

#include "common/simd.h"
#include "common/team_cpu.h"

namespace sv::SV_TARGET {
namespace {

constexpr int W = kWidth<double>;
constexpr int kShortRow = 4 * W;  // up to here, summing lanes would cost more than the products
constexpr int kChunk = 256;
template <class T>
constexpr int kPitch = kChunk + 64 / sizeof(T);
constexpr int kLargestTile = kVectorRegisters == 32 ? 5 : 3;

// One sample's running sums, with rows and columns to spare for whole tiles and vectors.
struct Sums {
  double* values;
  int64_t n, pitch;

  static int64_t padded(int64_t n) { return round_up(n + kLargestTile - 1, W); }
  double* row(int64_t i) const { return values + i * pitch; }
};

template <class To = double, class T>
SV_HD Vec<To> load_row(const T* from, int64_t stride, int count) {
  if (stride == 1) return load_as<To>(from, count);
  Vec<To> values{};
  for (int k = 0; k < count; ++k) values[k] = from[k * stride];
  return values;
}

// Asks memory for the next chunk a few rows at a time, while this one is being multiplied.
struct Lookahead {
  const char* row;
  int64_t stride, rows, bytes, per_tile;

  SV_HD void step() {
    for (int64_t i = 0; i < per_tile && rows > 0; ++i, --rows, row += stride)
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
  }
};

// Adds the dot products of whole vectors of rows to every tile of `sums` that touches the upper
// triangle. A tile that overhangs takes the last row again, into sums that are never read.
template <int S, class P>
__attribute__((noinline)) void add_tiles(const Sums sums, const P* rows, int64_t pitch, int length,
                                         double scale, Lookahead next) {
  const auto point = [&](const P** to, int64_t first) {
    SV_UNROLL
    for (int i = 0; i < S; ++i) to[i] = rows + smaller(first + i, sums.n - 1) * pitch;
  };
  for (int64_t i0 = 0; i0 < sums.n; i0 += S) {
    const P *x[S], *y[S];
    point(x, i0);
    const auto add_tile = [&](int64_t j0, auto diagonal) {
      point(y, j0);
      next.step();
      Vec<P> dots[S * S] = {};
      int64_t k = 0;
      do {
        Vec<P> columns[S];
        SV_UNROLL
        for (int j = 0; j < S; ++j) keep_in_register(columns[j] = load(y[j] + k));
        SV_UNROLL
        for (int i = 0; i < S; ++i) {
          Vec<P> value = diagonal ? columns[i] : load(x[i] + k);
          keep_in_register(value);
          SV_UNROLL
          for (int j = 0; j < S; ++j)
            if (!diagonal || j >= i) dots[i * S + j] += value * columns[j];
        }
      } while ((k += kWidth<P>) < length);
      P totals[round_up(S * S, kWidth<P>)];
      store_sums<P, S * S>(totals, dots);
      SV_UNROLL
      for (int i = 0; i < S; ++i) {
        SV_UNROLL
        for (int j = 0; j < S; ++j)
          if (!diagonal || j >= i) sums.row(i0 + i)[j0 + j] += scale * totals[i * S + j];
      }
    };
    add_tile(i0, std::true_type{});
    for (int64_t j0 = i0 + S; j0 < sums.n; j0 += S) add_tile(j0, std::false_type{});
  }
}

// The tile that wastes least on padding, counting that a small one loads more per product.
int best_tile(int64_t n) {
  const auto cost = [n](int side) {
    return round_up(n, side) * (round_up(n, side) + 1) * (side + 2.) / side;
  };
  int best = 1;
  for (int side = 2; side <= kLargestTile; ++side)
    if (cost(side) < cost(best)) best = side;
  return best;
}

template <class T, class P>
void add_long_rows(const Sums& sums, const GramTerm<T>& term, int64_t b, bool last_sample, int tile,
                   P* packed) {
  constexpr int V = kWidth<P>;
  const int64_t side = ceil_div(sums.n, tile), per_tile = ceil_div(sums.n, side * (side + 1) / 2);
  for (int64_t k0 = 0; k0 < term.length; k0 += kChunk) {
    const int length = int(smaller(kChunk, term.length - k0));
    const int64_t stride = term.rows.column;
    const P* rows = packed;
    int64_t pitch = kPitch<P>;
    // Rows are read in place unless they are a multiple of 2 KB apart, and so share cache sets.
    if constexpr (std::is_same_v<T, P>)
      if (stride == 1 && length % V == 0 && term.rows.row * sizeof(T) % 2048)
        rows = term.rows.at(b, 0, k0), pitch = term.rows.row;
    for (int64_t i = 0; rows == packed && i < sums.n; ++i) {
      const T* from = term.rows.at(b, i, k0);
      P* to = packed + i * kPitch<P>;
      int k = 0;
      if (stride == 1)
        for (; k + V <= length; k += V) store(to + k, load_row<P>(from + k, 1, V));
      for (; k < length; k += V)
        store(to + k, load_row<P>(from + k * stride, stride, int(smaller(V, length - k))));
    }
    const int64_t k1 = k0 + kChunk < term.length ? k0 + kChunk : 0;
    Lookahead next{};
    if (stride == 1 && (k1 || !last_sample))
      next = {reinterpret_cast<const char*>(term.rows.at(b + !k1, 0, k1)),
              term.rows.row * int64_t(sizeof(T)), sums.n,
              smaller(kChunk, term.length - k1) * int64_t(sizeof(T)), per_tile};
    with_constant<kLargestTile>(tile, [&](auto size) {
      add_tiles<size()>(sums, rows, pitch, length, term.scale(b), next);
    });
  }
}

// Writes the rows of a short term as columns: to[k * pitch + i], with zeros past n.
template <class T>
SV_HD void transpose_rows(const GramTerm<T>& term, int64_t b, int64_t n, int64_t pitch,
                          double* to) {
  for (int64_t i0 = 0; i0 < n; i0 += W) {
    const int rows = int(smaller(W, n - i0));
    if (term.rows.column != 1) {
      for (int64_t k = 0; k < term.length; ++k)
        store(to + k * pitch + i0, load_row(term.rows.at(b, i0, k), term.rows.row, rows));
      continue;
    }
    for (int64_t k0 = 0; k0 < term.length; k0 += W) {
      const int count = int(smaller(W, term.length - k0));
      Vec<double> square[W];
      SV_UNROLL
      for (int i = 0; i < W; ++i)
        square[i] = i < rows ? load_widened(term.rows.at(b, i0 + i) + k0, count) : Vec<double>{};
      transpose<double>(square);
      SV_UNROLL
      for (int k = 0; k < W; ++k) store(to + (k0 + k) * pitch + i0, square[k]);
    }
  }
}

// What is left to do for a sample once its long rows are summed.
struct ShortRows {
  const double* columns[2];
  int64_t lengths[2];
  double scales[2];
};

// The W x W square at (i0, j0) of the whole sum but k3. On the diagonal it is exactly symmetric.
SV_HD void sum_square(const Sums& sums, bool any_long, const ShortRows& rest, int64_t i0,
                      int64_t j0, Vec<double>* square) {
  SV_UNROLL
  for (int i = 0; i < W; ++i) square[i] = any_long ? load(sums.row(i0 + i) + j0) : Vec<double>{};
  if (any_long && i0 == j0) {
    transpose<double>(square);
    SV_UNROLL
    for (int i = 0; i < W; ++i)
      square[i] = first_lanes<double>(i) ? square[i] : load(sums.row(i0 + i) + j0);
  }
  for (int t = 0; t < 2; ++t) {
    if (!rest.lengths[t]) continue;
    Vec<double> dots[W] = {};
    const double* column = rest.columns[t];
    for (int64_t k = 0; k < rest.lengths[t]; ++k, column += sums.pitch) {
      const Vec<double> values = load(column + j0);
      SV_UNROLL
      for (int i = 0; i < W; ++i) dots[i] += column[i0 + i] * values;
    }
    SV_UNROLL
    for (int i = 0; i < W; ++i) square[i] += rest.scales[t] * dots[i];
  }
}

template <class T, class Out>
SV_HD void store_square(const Gram<T>& job, int64_t b, int64_t i0, int64_t j0,
                        const Vec<double>* square) {
  const int64_t n = job.n;
  const int count = int(smaller(W, n - j0));
  const Strided<T> offset = job.offset;
  Out* to = static_cast<Out*>(job.out) + (b * n + i0) * n + j0;
  SV_UNROLL
  for (int i = 0; i < W; ++i) {
    if (i0 + i >= n) break;
    Vec<double> values = square[i];
    if (offset.data) values += load_row(offset.at(b, i0 + i, j0), offset.column, count);
    store_narrowed(to + i * n, values, count);
  }
}

template <class T, class Out>
void gram_samples(const Gram<T>& job, int64_t begin, int64_t end, double* scratch) {
  const int64_t n = job.n, pitch = Sums::padded(n);
  const Sums sums{scratch, n, pitch};
  double* columns = scratch + pitch * pitch;
  Out* packed = reinterpret_cast<Out*>(columns + 2 * kShortRow * pitch);
  const bool any_long = larger(job.terms[0].length, job.terms[1].length) > kShortRow;
  const int tile = best_tile(n);
  for (int64_t b = begin; b < end; ++b) {
    if (any_long) std::memset(sums.values, 0, pitch * pitch * sizeof(double));
    ShortRows rest{};
    for (int t = 0; t < 2; ++t) {
      const GramTerm<T>& term = job.terms[t];
      if (term.length > kShortRow) {
        add_long_rows(sums, term, b, b + 1 == end, tile, packed);
      } else if (term.length) {
        double* to = columns + t * kShortRow * pitch;
        transpose_rows(term, b, n, pitch, to);
        rest.columns[t] = to, rest.lengths[t] = term.length, rest.scales[t] = term.scale(b);
      }
    }
    for (int64_t i0 = 0; i0 < n; i0 += W) {
      for (int64_t j0 = i0; j0 < n; j0 += W) {
        Vec<double> square[W];
        sum_square(sums, any_long, rest, i0, j0, square);
        store_square<T, Out>(job, b, i0, j0, square);
        if (j0 == i0) continue;
        transpose<double>(square);
        store_square<T, Out>(job, b, j0, i0, square);
      }
    }
  }
}

template <class T, class Out>
void gram_as(const Gram<T>& job) {
  const int64_t pitch = Sums::padded(job.n), length = job.terms[0].length + job.terms[1].length;
  const int64_t work = job.batch * (job.n + 4) * job.n * (length + 16) * sizeof(Out) / 128;
  parallel_ranges(job.batch, threads_for(job.batch, work),
                  pitch * (pitch + 2 * kShortRow + kPitch<double>) * sizeof(double),
                  [&](int64_t begin, int64_t end, void* scratch) {
    gram_samples<T, Out>(job, begin, end, static_cast<double*>(scratch));
  });
}

template <class T>
void gram(const Gram<T>& job) { job.wide ? gram_as<T, double>(job) : gram_as<T, T>(job); }

// A strip of columns of one sample, copied so that its rows cannot share a cache set.
template <class T>
struct Strip {
  const T *symmetric, *packed;  // (n, pitch) and (n, V vectors)
  int64_t n, pitch, length;
  T scale;
  int last;  // the columns in the last vector
};

// Rows [i0, i0 + I) of D in one strip: stores k D if `to` is given, and returns D * X.
template <class T, int I, int V>
__attribute__((noinline)) Vec<T> backward_tile(const Strip<T>& strip, int64_t i0, T* to) {
  constexpr int kLanes = kWidth<T>;
  Vec<T> sums[I][V] = {};
  const T *factors = strip.symmetric + i0, *from = strip.packed;
  int64_t j = strip.n;
  do {
    Vec<T> values[V];
    SV_UNROLL
    for (int v = 0; v < V; ++v) keep_in_register(values[v] = load(from + v * kLanes));
    SV_UNROLL
    for (int i = 0; i < I; ++i) {
      SV_UNROLL
      for (int v = 0; v < V; ++v) sums[i][v] += factors[i] * values[v];
    }
    factors += strip.pitch, from += V * kLanes;
  } while (--j);
  Vec<T> overlaps[V] = {};
  const T scale = strip.scale, *own = strip.packed + i0 * V * kLanes;
  const int64_t length = strip.length;
  const int last = strip.last;
  SV_UNROLL
  for (int i = 0; i < I; ++i) {
    SV_UNROLL
    for (int v = 0; v < V; ++v) {
      overlaps[v] += sums[i][v] * load(own + (i * V + v) * kLanes);
      if (!to) continue;
      if (v + 1 < V) store(to + i * length + v * kLanes, scale * sums[i][v]);
      else store_first(to + i * length + v * kLanes, scale * sums[i][v], last);
    }
  }
  for (int v = 1; v < V; ++v) overlaps[0] += overlaps[v];
  return overlaps[0];
}

// grad + grad^T, into rows of `pitch`, a whole number of vectors.
template <class T>
void symmetrise(const Strided<T>& grad, int64_t b, int64_t n, int64_t pitch, T* to) {
  for (int64_t i = 0; i < n; ++i)
    for (int64_t j = i; j < n; ++j)
      to[i * pitch + j] = to[j * pitch + i] = *grad.at(b, i, j) + *grad.at(b, j, i);
}

constexpr int kStripVectors = kVectorRegisters / 8, kStripRows = 6, kStripsAhead = 1;

template <class T>
void backward_sample(const GramBackward<T>& job, int64_t b, T* scratch) {
  constexpr int kLanes = kWidth<T>;
  const int64_t n = job.n, length = job.term.length, pitch = round_up(n, kLanes);
  T *symmetric = scratch, *packed = scratch + pitch * pitch;
  symmetrise(job.grad, b, n, pitch, symmetric);
  Strip<T> strip{symmetric, packed, n, pitch, length, T(job.term.scale(b)), 0};
  double overlap = 0;
  for (int64_t k0 = 0; k0 < length; k0 += kStripVectors * kLanes) {
    const int columns = int(smaller(kStripVectors * kLanes, length - k0));
    Vec<T> overlaps{};
    with_constant<kStripVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
      constexpr int V = vectors();
      strip.last = columns - (V - 1) * kLanes;
      for (int64_t j = 0; j < n; ++j) {
        const T* from = job.term.rows.at(b, j) + k0;
        SV_UNROLL
        for (int v = 0; v < V; ++v, from += kLanes)
          store(packed + (j * V + v) * kLanes,
                v + 1 < V ? load(from) : load_first(from, strip.last));
      }
      for (int64_t i0 = 0; i0 < n; i0 += kStripRows) {
        if (k0 + (kStripsAhead + 1) * V * kLanes <= length) {
          for (int64_t i = i0; i < smaller(n, i0 + kStripRows); ++i) {
            const int64_t at = (b * n + i) * length + k0 + kStripsAhead * V * kLanes;
            for (int k = 0; k < V * kLanes; k += 64 / sizeof(T)) {
              __builtin_prefetch(job.term.rows.data + at + k, 0, 2);
              if (job.grad_rows) __builtin_prefetch(job.grad_rows + at + k, 0, 2);
            }
          }
        }
        T* to = job.grad_rows ? job.grad_rows + (b * n + i0) * length + k0 : nullptr;
        with_constant<kStripRows>(smaller(kStripRows, n - i0), [&](auto rows) {
          overlaps += backward_tile<T, rows(), V>(strip, i0, to);
        });
      }
    });
    if (job.grad_scale) overlap += sum_rows<T, 1>(&overlaps)[0];
  }
  if (job.grad_scale) job.grad_scale[b] = T(overlap / 2);
}

template <class T>
void gram_backward(const GramBackward<T>& job) {
  const int64_t pitch = round_up(job.n, kWidth<T>);
  const int64_t work = job.batch * (job.n + 4) * job.n * (job.term.length + 32) / 16;
  parallel_ranges(job.batch, threads_for(job.batch, work),
                  pitch * (pitch * sizeof(T) + kStripVectors * kVectorBytes),
                  [&](int64_t begin, int64_t end, void* scratch) {
    for (int64_t b = begin; b < end; ++b) backward_sample(job, b, static_cast<T*>(scratch));
  });
}

SV_EXPORT_GRAM(gram, gram_backward);

}  // namespace
}  // namespace sv::SV_TARGET
