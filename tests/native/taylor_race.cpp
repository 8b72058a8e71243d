// Runs the CUDA bodies of the Gram, contraction and jet kernels on real threads, for
// ThreadSanitizer and AddressSanitizer, and compares each result with plain loops.
#include "contraction/contraction.h"
#include "gram/gram.h"
#include "jet/jet.h"
#include "team_threads.h"

namespace sv::SV_TARGET {
namespace {

template <class T>
constexpr double kTolerance = sizeof(T) == 4 ? 1e-4 : 1e-12;

// Random values of shape (batch, rows, columns).
template <class T>
struct Block {
  int64_t rows, columns;
  std::vector<T> values;

  Block(int64_t batch, int64_t rows, int64_t columns)
      : rows(rows), columns(columns), values(random_values<T>(batch * rows * columns)) {}
  Strided<T> view() const { return {values.data(), rows * columns, columns, 1}; }
  double operator()(int64_t b, int64_t i, int64_t k) const { return *view().at(b, i, k); }
  double dot(int64_t b, int64_t i, int64_t j) const {
    double sum = 0;
    for (int64_t k = 0; k < columns; ++k) sum += (*this)(b, i, k) * (*this)(b, j, k);
    return sum;
  }
};

template <class T>
void check_gram(int64_t n, int64_t length, int lanes) {
  const int64_t batch = 2;
  const Block<T> x(batch, n, 3), y(batch, n, length), k3(batch, n, n), grad(batch, n, n);
  const auto k1 = random_values<T>(batch), k2 = random_values<T>(batch);
  const GramTerm<T> slope{x.view(), 3, k1.data(), 1}, bend{y.view(), length, k2.data(), 1};
  Block<T> out(batch, n, n), grad_y(batch, n, length), grad_k2(batch, 1, 1);
  const GramBody<T> forward{{{slope, bend}, k3.view(), out.values.data(), false, batch, n}};
  launch_threads(forward, batch, forward.scratch_bytes(), lanes);
  const GramBackwardBody<T> backward{
      {grad.view(), bend, grad_y.values.data(), grad_k2.values.data(), batch, n}};
  launch_threads(backward, batch, backward.scratch_bytes(), lanes);

  for (int64_t b = 0; b < batch; ++b) {
    double overlap = 0;
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        const double want = k1[b] * x.dot(b, i, j) + k2[b] * y.dot(b, i, j) + k3(b, i, j);
        expect_close("assembly", out(b, i, j), want, kTolerance<T>);
        overlap += grad(b, i, j) * y.dot(b, i, j);
      }
      for (int64_t k = 0; k < length; ++k) {
        double want = 0;
        for (int64_t j = 0; j < n; ++j) want += (grad(b, i, j) + grad(b, j, i)) * y(b, j, k);
        expect_close("gradient of rows", grad_y(b, i, k), k2[b] * want, kTolerance<T>);
      }
    }
    expect_close("gradient of scale", grad_k2(b, 0, 0), overlap, kTolerance<T> * n);
  }
}

template <class T, int Side>
void check_contraction(int64_t n, int64_t m, int64_t units, int64_t slices, bool two_sided) {
  const int64_t batch = 2, pairs = m * (m + 1) / 2;
  const Block<T> cotangents(batch, n, units), weight(batch, 1, units);
  const Block<T> left(batch, m, units), second(batch, m, units), &right = two_sided ? second : left;
  Block<T> out(slices * batch, n, pairs);
  using Body = ContractionBody<T, Side>;
  const Body body{{cotangents.view(), weight.view(), left.view(),
                   two_sided ? right.view() : Strided<T>{}, out.values.data(), batch, n, m, units},
                  slices};
  launch_threads(body, body.items(), Body::kScratchBytes, Body::kLanes);

  for (int64_t b = 0; b < batch; ++b)
    for (int64_t i = 0; i < n; ++i)
      for (int64_t a = 0, p = 0; a < m; ++a)
        for (int64_t c = a; c < m; ++c, ++p) {
          double got = 0, want = 0;
          for (int64_t slice = 0; slice < slices; ++slice) got += out(slice * batch + b, i, p);
          for (int64_t u = 0; u < units; ++u)
            want += cotangents(b, i, u) * weight(b, 0, u) *
                    (left(b, a, u) * right(b, c, u) + left(b, c, u) * right(b, a, u)) / 2;
          expect_close("contraction", got, want, kTolerance<T>);
        }
}

template <class T>
void check_jet(int64_t size, int lanes) {
  const int64_t m = 3, count = 4, pairs[] = {0, 0, 1, 2, 0, 2, 1, 1};
  const Block<T> d(1, 2, size), first(1, m, size), second(1, count, size);
  Block<T> out_first(1, m, size), out_second(1, count, size);
  const JetBody<T> job{d.view().at(0, 0), d.view().at(0, 1), first.values.data(),
                       second.values.data(), pairs, out_first.values.data(),
                       out_second.values.data(), m, count, size};
  with_widest_loads(job, [&](auto body) {
    expect_close("bytes in a load", sizeof(*body.d1), size % 4 ? sizeof(T) : 16, 0);
    body.rows = 2, body.columns = 16;
    launch_threads(body, body.items(), 0, lanes);
  });
  for (int64_t r = 0; r < size; ++r) {
    for (int64_t a = 0; a < m; ++a)
      expect_close("first order", out_first(0, a, r), d(0, 0, r) * first(0, a, r), kTolerance<T>);
    for (int64_t p = 0; p < count; ++p) {
      const double bend = d(0, 1, r) * first(0, pairs[p], r) * first(0, pairs[count + p], r);
      expect_close("second order", out_second(0, p, r), d(0, 0, r) * second(0, p, r) + bend,
                   kTolerance<T>);
    }
  }
}

template <class T>
void check_all() {
  check_gram<T>(1, 1, 4);
  check_gram<T>(9, 70, 32);
  check_gram<T>(12, 33, 4);
  check_gram<T>(55, 40, 8);
  check_contraction<T, 8>(3, 9, 40, 1, false);
  check_contraction<T, 2>(17, 5, 100, 3, true);
  check_jet<T>(37, 4);
  check_jet<T>(76, 4);
}

}  // namespace
}  // namespace sv::SV_TARGET

int main() {
  sv::SV_TARGET::check_all<float>();
  sv::SV_TARGET::check_all<double>();
}
