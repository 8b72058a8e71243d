// An activation's table: its value and two derivatives, for each unit and sample of a tile.
#pragma once

#include "fused/cpu/tile.h"
#include "fused/functions.h"

namespace sv::SV_TARGET::fused {

// Replaces the arguments in the table's plane of values by f, and fills the other two planes.
template <class T>
void evaluate(const Step& step, T* values, T* firsts, T* seconds, Index length) {
  with_function<T>(step, [=](auto function) {
    for (Index e = 0; e < length; e += kWidth<T>) {
      const Derivatives<T> f = function(load(values + e));
      store(values + e, f.value);
      store(firsts + e, f.first);
      store(seconds + e, f.second);
    }
  });
}

// Fills the table of an activation. A scale and shift before it are folded in: the derivatives
// are those of f(scale * z + shift) in z, so neither pass spends a step on a batch norm.
template <class T>
void tabulate(const Tile<T>& tile, const Step& step, Range range) {
  if (range.begin == range.end) return;
  const Index samples = tile.layout.samples, length = (range.end - range.begin) * samples;
  const Rows<T> a = tile[step.a];
  T *firsts = tile[step.b][range.begin], *seconds = tile.plane(step.b, 1)[range.begin];
  T* values = tile.plane(step.b, 2)[range.begin];
  const T* scales = step.second == kAbsent ? nullptr : tile.scales(step.second);
  const Repeater<T> repeat = tile.repeater();
  const Bits<T> lane = positions<T>() >> __builtin_ctzll(samples);
  const Index lanes = kWidth<T> / samples;
  // The vector of the table that starts at row `first`, from one vector for each of its rows.
  const auto pack = [&](Index first, auto row) {
    Vec<T> packed = row(first);
    for (Index k = 1; k < smaller(lanes, range.end - first); ++k) {
      packed = lane == Integer<T>(k) ? row(first + k) : packed;
    }
    return packed;
  };

  const Index size = step.out.size;
  for (Index e = 0, first = range.begin; e < length; e += kWidth<T>, first += lanes) {
    store(values + e, pack(first, [&](Index u) {
      return scales ? repeat(a[u]) * scales[u] + scales[size + u] : repeat(a[u]);
    }));
  }
  evaluate(step, values, firsts, seconds, length);
  for (Index e = 0, first = range.begin; scales && e < length; e += kWidth<T>, first += lanes) {
    const Vec<T> scale = pack(first, [&](Index u) { return splat(scales[u]); });
    store(firsts + e, load(firsts + e) * scale);
    store(seconds + e, load(seconds + e) * scale * scale);
  }
}

}  // namespace sv::SV_TARGET::fused
