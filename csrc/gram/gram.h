// Gram matrices and the assembly of the covariance, with long sums kept in float64:
//
//   out[b] = k1[b] X[b] X[b]^T + k2[b] Y[b] Y[b]^T + k3[b]
//
// Here are the arguments of the forward and backward kernels, and the bodies that CUDA runs.
#pragma once

#include "common/strided.h"

namespace sv::SV_TARGET {

// One term. Absent `scales` are 1, and a term of length 0 adds nothing.
template <class T>
struct GramTerm {
  Strided<T> rows;
  int64_t length;
  const T* scales;
  int64_t scale_stride;

  SV_HD double scale(int64_t b) const { return scales ? scales[b * scale_stride] : 1; }
};

template <class T>
struct Gram {
  GramTerm<T> terms[2];
  Strided<T> offset;  // k3, optional
  void* out;          // (B, n, n) of double if `wide`, else of T
  bool wide;
  int64_t batch, n;
};

template <class T, void (*Run)(const Gram<T>&)>
void gram_entry(SV_STRIDED_PARAMETERS(x), int64_t length, void* out, bool wide, int64_t batch,
                int64_t n) {
  Run({{{SV_STRIDED(x), length, nullptr, 0}, {}}, {}, out, wide, batch, n});
}

template <class T, void (*Run)(const Gram<T>&)>
void assembly_entry(SV_STRIDED_PARAMETERS(x), int64_t x_length, const T* k1, int64_t k1_stride,
                    SV_STRIDED_PARAMETERS(y), int64_t y_length, const T* k2, int64_t k2_stride,
                    SV_STRIDED_PARAMETERS(k3), T* out, int64_t batch, int64_t n) {
  Run({{{SV_STRIDED(x), x_length, k1, k1_stride}, {SV_STRIDED(y), y_length, k2, k2_stride}},
       SV_STRIDED(k3), out, false, batch, n});
}

// The gradients of one term. With D = (grad + grad^T) X, they are k D for X and <D, X> / 2 for k.
template <class T>
struct GramBackward {
  Strided<T> grad;
  GramTerm<T> term;  // the last stride of its rows is 1
  T* grad_rows;      // (B, n, length), optional
  T* grad_scale;     // (B,), optional
  int64_t batch, n;
};

template <class T, void (*Run)(const GramBackward<T>&)>
void gram_backward_entry(SV_STRIDED_PARAMETERS(grad), const T* x, int64_t length, const T* k,
                         int64_t k_stride, T* grad_rows, T* grad_scale, int64_t batch, int64_t n) {
  Run({SV_STRIDED(grad), {{x, n * length, length, 1}, length, k, k_stride}, grad_rows, grad_scale,
       batch, n});
}

constexpr int kGramColumns = 32;
constexpr int kGramPitch = kGramColumns + 1;  // odd, so that rows fall in different banks

// Copies up to kGramColumns columns of a sample's rows into scratch, and returns how many.
template <class Team, class T, class Staged>
SV_HD int stage_columns(const Team& team, const GramTerm<T>& term, int64_t b, int n, int64_t k0,
                        Staged* tile) {
  const int count = int(smaller(kGramColumns, term.length - k0));
  for (int e = team.lane; e < n * count; e += team.lanes)
    tile[e / count * kGramPitch + e % count] = *term.rows.at(b, e / count, k0 + e % count);
  return count;
}

// A team owns one sample. It stages the rows once, and each lane owns some 2 x 2 blocks on or
// above the diagonal. Sums run in a fixed order, so reruns agree bit for bit.
template <class T>
struct GramBody {
  Gram<T> job;

  SV_HD int side() const { return int(job.n + 1) / 2 * 2; }
  size_t scratch_bytes() const { return side() * (side() + 1 + kGramPitch) * sizeof(double); }

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t b, void* scratch) const {
    const int n = int(job.n), half = side() / 2, pitch = side() + 1;
    double *sums = static_cast<double*>(scratch), *tile = sums + side() * pitch;
    for (int e = team.lane; e < side() * (pitch + kGramPitch); e += team.lanes) sums[e] = 0;
    team.sync();
    SV_UNROLL
    for (int t = 0; t < 2; ++t) {
      const GramTerm<T>& term = job.terms[t];
      const double scale = term.scale(b);
      for (int64_t k0 = 0; k0 < term.length; k0 += kGramColumns) {
        const int count = stage_columns(team, term, b, n, k0, tile);
        team.sync();
        for (int e = team.lane; e < half * (half + 1) / 2; e += team.lanes) {
          // Blocks are taken along wrapped diagonals, which meets each unordered pair once.
          const int p = e % half, q = (p + e / half) % half;
          const int i = 2 * (p < q ? p : q), j = 2 * (p < q ? q : p);
          const double *x = tile + i * kGramPitch, *y = tile + j * kGramPitch;
          double s00 = 0, s01 = 0, s10 = 0, s11 = 0;
          for (int k = 0; k < count; ++k) {
            s00 += x[k] * y[k], s01 += x[k] * y[kGramPitch + k];
            s10 += x[kGramPitch + k] * y[k], s11 += x[kGramPitch + k] * y[kGramPitch + k];
          }
          double* to = sums + i * pitch + j;
          to[0] += scale * s00, to[1] += scale * s01;
          to[pitch] += scale * s10, to[pitch + 1] += scale * s11;
        }
        team.sync();
      }
    }
    for (int e = team.lane; e < n * n; e += team.lanes) {
      const int i = e / n, j = e % n;
      double value = i < j ? sums[i * pitch + j] : sums[j * pitch + i];
      if (job.offset.data) value += *job.offset.at(b, i, j);
      if (job.wide) static_cast<double*>(job.out)[b * n * n + e] = value;
      else static_cast<T*>(job.out)[b * n * n + e] = T(value);
    }
  }
};

// A team owns one sample, and each lane some entries of D in the columns that are staged.
template <class T>
struct GramBackwardBody {
  GramBackward<T> job;

  size_t scratch_bytes() const { return job.n * (job.n + kGramPitch) * sizeof(T); }

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t b, void* scratch) const {
    const int n = int(job.n);
    T *symmetric = static_cast<T*>(scratch), *tile = symmetric + n * n;
    for (int e = team.lane; e < n * n; e += team.lanes)
      symmetric[e] = *job.grad.at(b, e / n, e % n) + *job.grad.at(b, e % n, e / n);
    const T scale = T(job.term.scale(b));
    double overlap = 0;
    for (int64_t k0 = 0; k0 < job.term.length; k0 += kGramColumns) {
      const int count = stage_columns(team, job.term, b, n, k0, tile);
      team.sync();
      for (int e = team.lane; e < n * count; e += team.lanes) {
        const int i = e / count, k = e % count;
        T sum = 0;
        for (int j = 0; j < n; ++j) sum += symmetric[j * n + i] * tile[j * kGramPitch + k];
        overlap += sum * tile[i * kGramPitch + k];
        if (job.grad_rows) job.grad_rows[(b * n + i) * job.term.length + k0 + k] = scale * sum;
      }
      team.sync();
    }
    overlap = team.sum(overlap);
    if (job.grad_scale && team.lane == 0) job.grad_scale[b] = T(overlap / 2);
  }
};

}  // namespace sv::SV_TARGET

// Exports both dtypes of a target's `Forward` and `Backward` function templates.
#define SV_EXPORT_GRAM(Forward, Backward)                                         \
  SV_EXPORT("gram_f32", gram_entry<float, Forward<float>>);                       \
  SV_EXPORT("gram_f64", gram_entry<double, Forward<double>>);                     \
  SV_EXPORT("assembly_f32", assembly_entry<float, Forward<float>>);               \
  SV_EXPORT("assembly_f64", assembly_entry<double, Forward<double>>);             \
  SV_EXPORT("gram_backward_f32", gram_backward_entry<float, Backward<float>>);    \
  SV_EXPORT("gram_backward_f64", gram_backward_entry<double, Backward<double>>)
