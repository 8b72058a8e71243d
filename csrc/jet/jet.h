// The chain rule of an elementwise function over all lanes of a jet, in one pass:
//
//   out_first[a] = d1 first[a]        out_second[p] = d1 second[p] + d2 first[a_p] first[c_p]
//
// Every lane is a contiguous row of `size` values. One body serves the CPU and CUDA.
#pragma once

#include <cmath>

#include "common/packet.h"

namespace sv::SV_TARGET {

// A team owns `columns` columns of `rows` lanes, counting the m first-order lanes and then the
// second-order ones. The tangents that it reads again for each pair come from cache.
template <class T>
struct JetBody {
  const T *d1, *d2, *first, *second;  // d2 and second are optional
  const int64_t* pairs;               // (2, count)
  T *out_first, *out_second;
  int64_t m, count, size;
  int64_t rows = 0, columns = 0;

  SV_HD int64_t row_groups() const { return ceil_div(m + count, rows); }
  SV_HD int64_t items() const { return row_groups() * ceil_div(size, columns); }
  SV_HD bool in_range(int64_t lane) const { return 0 <= lane && lane < m; }

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void*) const {
    const int64_t row0 = item % row_groups() * rows, begin = item / row_groups() * columns;
    const int width = int(smaller(columns, size - begin));
    const auto fill = [&](T* __restrict__ to, auto value) {
      for (int r = team.lane; r < width; r += team.lanes) to[r] = value(r);
    };
    const T* slope = d1 + begin;
    for (int64_t row = row0; row < smaller(row0 + rows, m); ++row) {
      const T* from = first + row * size + begin;
      fill(out_first + row * size + begin, [=](int r) { return slope[r] * from[r]; });
    }
    for (int64_t p = larger(row0 - m, 0); p < smaller(row0 + rows - m, count); ++p) {
      T* to = out_second + p * size + begin;
      const T* old = second ? second + p * size + begin : nullptr;
      if (!d2) {
        if (old) fill(to, [=](int r) { return slope[r] * old[r]; });
        else fill(to, [](int) { return T(0); });
      } else if (!in_range(pairs[p]) || !in_range(pairs[count + p])) {
        fill(to, [](int) { return T(NAN); });  // on a GPU, an error would need a sync
      } else {
        const T *bend = d2 + begin, *x = first + pairs[p] * size + begin;
        const T* y = first + pairs[count + p] * size + begin;
        if (old) fill(to, [=](int r) { return slope[r] * old[r] + bend[r] * x[r] * y[r]; });
        else fill(to, [=](int r) { return bend[r] * x[r] * y[r]; });
      }
    }
  }
};

// Calls `run` with the same job over packets if every row is aligned for them, or else as it is.
template <class T, class Run>
void with_widest_loads(const JetBody<T>& body, const Run& run) {
  uintptr_t bits = body.size * sizeof(T);
  const T* rows[] = {body.d1, body.d2, body.first, body.second, body.out_first, body.out_second};
  for (const T* row : rows) bits |= uintptr_t(row);
  if (bits % 16) return run(body);
  const auto wide = [](const T* row) { return reinterpret_cast<Packet<T>*>(const_cast<T*>(row)); };
  run(JetBody<Packet<T>>{wide(body.d1), wide(body.d2), wide(body.first), wide(body.second),
                         body.pairs, wide(body.out_first), wide(body.out_second), body.m,
                         body.count, body.size / Packet<T>::kSize});
}

template <class T, void (*Run)(JetBody<T>)>
void jet_entry(const T* d1, const T* d2, const T* first, const T* second, const int64_t* pairs,
               T* out_first, T* out_second, int64_t m, int64_t count, int64_t size) {
  Run({d1, d2, first, second, pairs, out_first, out_second, m, count, size});
}

}  // namespace sv::SV_TARGET
