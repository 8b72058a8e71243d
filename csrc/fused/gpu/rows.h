// Steps that set, scale, move or reduce whole rows.
#pragma once

#include "fused/gpu/tile.h"

namespace sv::SV_TARGET::fused_gpu {

template <class T>
SV_HD void seed(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const bool moves = step.first == kAbsent;
  const Strided values = moves ? tile.call.x : tile.tensors[step.first], scale = tile.call.scale;
  fill(thread, tile, step, box, [&](int sample, int lane) {
    return [&, sample, lane](int a) {
      if (lane == 0) return element<T>(values, tile.first + sample, a);
      if (lane != 1 + a || !moves) return T(0);
      return scale.data ? element<T>(scale, a) : T(1);
    };
  });
}

template <class T>
SV_HD void identity(int thread, const Tile<T>& tile, const Step& step, Box box) {
  fill(thread, tile, step, box, [](int, int lane) { return [=](int i) { return T(i == lane); }; });
}

template <class T>
SV_HD void scale(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a];
  const Coefficients& spec = tile.coefficients[step.first];
  const bool jet = step.out.arena == Arena::kJets;
  fill(thread, tile, step, box, [&](int sample, int lane) {
    return [&, from = a.from(sample, lane), shifted = jet && lane == 0](int u) {
      const Affine<T> by = affine<T, T>(spec, tile.tensors, u);
      return by.scale * from(u) + (shifted ? by.shift : T(0));
    };
  });
}

template <class T>
SV_HD void add(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a];
  const T factor = step.scalars[0];
  fill(thread, tile, step, box, [&](int sample, int lane) {
    return [factor, from = a.from(sample, lane)](int u) { return factor * from(u); };
  });
}

template <class T>
SV_HD void weigh(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a], b = tile[step.b];
  fill(thread, tile, step, box, [&](int sample, int lane) {
    return [by = b.from(sample), from = a.from(sample, lane)](int u) { return by(u) * from(u); };
  });
}

template <class T>
SV_HD void route(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a];
  const Route* routes = tile.call.routes + step.first;
  const int count = step.second;
  fill(thread, tile, step, box, [&](int sample, int lane) {
    return [=, from = a.from(sample, lane)](int u) {
      int low = 0;
      for (int high = count; low < high;) {
        const int middle = (low + high) / 2;
        if (routes[middle].to < u) low = middle + 1;
        else high = middle;
      }
      T total = 0;
      for (; low < count && routes[low].to == u; ++low) total += from(routes[low].from);
      return total;
    };
  });
}

// A sum or a maximum. Where rows are short, several threads share a column.
template <class T, class Team>
SV_HD void reduce(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a], out = tile[step.out], addend = tile[step.addend];
  const bool sums = step.op == Op::kSum;
  const auto join = [=](T x, T y) { return sums ? x + y : (y > x || y != y ? y : x); };
  const int first = box.across.begin * out.lanes, end = box.across.end * out.lanes;
  const int rows = step.a.size;
  const T factor = step.scalars[0];
  const Seat seat(team.lane, end - first);
  T* parts = static_cast<T*>(tile.spare);
  for (int column = first + seat.column; column < end; column += seat.width) {
    T total = sums ? T(0) : T(-INFINITY);
    for (int u = seat.slot; u < rows && seat.slot < seat.slots; u += seat.slots) {
      total = join(total, a(u, column));
    }
    if (seat.slots > 1) {  // Then every thread has just one column.
      parts[team.lane] = total;
      team.sync();
      for (int slot = 1; seat.slot == 0 && slot < least(seat.slots, rows); ++slot) {
        total = join(total, parts[slot * seat.width + seat.column]);
      }
    }
    if (seat.slot > 0) return;
    if (sums) out(0, column) = (addend.lanes ? addend(0, column) : T(0)) + factor * total;
    else out(0, column) = column % out.lanes == 0 ? total : T(0);
  }
}

}  // namespace sv::SV_TARGET::fused_gpu
