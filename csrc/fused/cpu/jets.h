// The chain and product rules over all lanes. In a narrow tile each vector of pairs overruns into
// the next, which is written after it, so `out` never shares memory with an operand.
#pragma once

#include "fused/cpu/tables.h"

namespace sv::SV_TARGET::fused {

// The value, the tangents and the pairs of one row, each added to the addend's.
template <class T>
struct JetWriter {
  Rows<T> out, addend;
  Bits<T> is_value;
  Index tangent_length;
  const Pair *pairs, *pairs_end;

  JetWriter(const Tile<T>& tile, const Step& step)
      : out(tile[step.out]),
        addend(tile[step.addend]),
        is_value(tile.first_lane()),
        tangent_length(smaller(tile.list.jet_lanes, 1 + tile.list.inputs) * tile.layout.samples),
        pairs(tile.pairs()),
        pairs_end(pairs + (tile.list.hessian == Hessian::kInJets ? tile.layout.pair_count : 0)) {}

  template <class Linear, class Curved>
  SV_HD void write(Index u, Vec<T> value, Linear linear, Curved curved) const {
    T *to = out[u], *base = addend[u];
    store(to, load(base) + (is_value ? value : linear(0)));
    for (Index c = kWidth<T>; c < tangent_length; c += kWidth<T>) {
      store(to + c, load(base + c) + linear(c));
    }
    for (const Pair* p = pairs; p != pairs_end; ++p) {
      store(to + p->lane, load(base + p->lane) + linear(p->lane) + curved(*p));
    }
  }
};

template <class T>
void activate(const Tile<T>& tile, const Step& step) {
  const Range range = tile.share(step.out.size);
  tabulate(tile, step, range);
  const Rows<T> a = tile[step.a];
  const Rows<T> firsts = tile[step.b], seconds = tile.plane(step.b, 1);
  const Rows<T> values = tile.plane(step.b, 2);
  with_repeater<T>(tile.layout.samples, [&](auto repeat) {
    const JetWriter<T> writer(tile, step);
    for (Index u = range.begin; u < range.end; ++u) {
      const T* z = a[u];
      const Vec<T> first = repeat(firsts[u]), second = repeat(seconds[u]);
      writer.write(
          u, load(values[u]), [&](Index c) { return first * load(z + c); },
          [&](const Pair& p) { return second * repeat(z + p.left) * load(z + p.right); });
    }
  });
}

// The second derivative of x * y that comes from their tangents.
template <class T>
SV_HD Vec<T> crossed(const Repeater<T>& repeat, const T* x, const T* y, const Pair& p) {
  return repeat(x + p.left) * load(y + p.right) + repeat(y + p.left) * load(x + p.right);
}

template <class T>
void multiply(const Tile<T>& tile, const Step& step) {
  const Rows<T> a = tile[step.a], b = tile[step.b];
  const Repeater<T> repeat = tile.repeater();
  const JetWriter<T> writer(tile, step);
  const Range range = tile.share(step.out.size);
  for (Index u = range.begin; u < range.end; ++u) {
    const T *x = a[u], *y = b[u];
    const Vec<T> x0 = repeat(x), y0 = repeat(y);
    writer.write(
        u, x0 * y0, [&](Index c) { return x0 * load(y + c) + y0 * load(x + c); },
        [&](const Pair& p) { return crossed(repeat, x, y, p); });
  }
}

}  // namespace sv::SV_TARGET::fused
