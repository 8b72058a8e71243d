// Steps that set, scale, move or reduce whole rows. Those with an addend may overwrite it.
#pragma once

#include "fused/cpu/tile.h"

namespace sv::SV_TARGET::fused {

// out[u] = addend[u] + term(column), where term = make(u).
template <class T, class Make>
SV_HD void add_rows(const Tile<T>& tile, const Step& step, Make make) {
  const Rows<T> out = tile[step.out], addend = tile[step.addend];
  const Index length = tile.length(step.out);
  const Range range = tile.share(step.out.size);
  for (Index u = range.begin; u < range.end; ++u) {
    const auto term = make(u);
    T *to = out[u], *base = addend[u];
    for (Index c = 0; c < length; c += kWidth<T>) store(to + c, load(base + c) + term(c));
  }
}

template <class T>
void clear(const Tile<T>& tile, const Block& block, Range range) {
  const Index pitch = tile[block].stride ? tile[block].stride : tile.length(block);
  __builtin_memset(tile[block][range.begin], 0, (range.end - range.begin) * pitch * sizeof(T));
}

// A tile that the batch does not fill repeats its last sample.
template <class T>
void seed(const Tile<T>& tile, const Step& step) {
  const Rows<T> out = tile[step.out];
  const Index samples = tile.layout.samples;
  const Range range = tile.share(step.out.size);
  const Strided& values = step.first == kAbsent ? tile.x : tile.tensors[step.first];
  const bool tangents = step.first == kAbsent && tile.list.jet_lanes > 1;
  clear(tile, step.out, range);
  for (Index a = range.begin; a < range.end; ++a) {
    const T scale = tangents && tile.scale.data ? element<T>(tile.scale, a) : T(1);
    for (Index s = 0; s < samples; ++s) {
      out[a][s] = element<T>(values, smaller(tile.first + s, tile.end - 1), a);
      if (tangents) out[a][(1 + a) * samples + s] = scale;
    }
  }
}

template <class T>
void identity(const Tile<T>& tile, const Step& step) {
  const Rows<T> out = tile[step.out];
  const Index samples = tile.layout.samples;
  const Range range = tile.share(step.out.size);
  clear(tile, step.out, range);
  for (Index i = range.begin; i < range.end; ++i) {
    for (Index s = 0; s < samples; ++s) out[i][i * samples + s] = 1;
  }
}

template <class T>
void scale(const Tile<T>& tile, const Step& step) {
  const Rows<T> a = tile[step.a];
  const T *scales = tile.scales(step.first), *shifts = scales + step.out.size;
  const Bits<T> value = step.out.arena == Arena::kJets ? tile.first_lane() : Bits<T>{};
  add_rows(tile, step, [&](Index u) {
    const Vec<T> zero{}, factor = splat(scales[u]), shift = value ? splat(shifts[u]) : zero;
    return [=, from = a[u]](Index c) { return factor * load(from + c) + (c ? zero : shift); };
  });
}

template <class T>
void add(const Tile<T>& tile, const Step& step) {
  const Rows<T> a = tile[step.a];
  const T factor = step.scalars[0];
  add_rows(tile, step, [&](Index u) {
    return [=, from = a[u]](Index c) { return factor * load(from + c); };
  });
}

template <class T>
void weigh(const Tile<T>& tile, const Step& step) {
  const Rows<T> a = tile[step.a], b = tile[step.b];
  const Repeater<T> repeat = tile.repeater();
  add_rows(tile, step, [&](Index u) {
    return [factor = repeat(b[u]), from = a[u]](Index c) { return factor * load(from + c); };
  });
}

template <class T>
void sum(const Tile<T>& tile, const Step& step) {
  const Rows<T> a = tile[step.a];
  const T factor = step.scalars[0];
  const Index size = step.a.size;
  add_rows(tile, step, [&](Index) {
    return [=](Index c) {
      Vec<T> totals[4] = {};
      Index u = 0;
      for (; u + 4 <= size; u += 4) {
        SV_UNROLL
        for (int k = 0; k < 4; ++k) totals[k] += load(a[u + k] + c);
      }
      for (; u < size; ++u) totals[0] += load(a[u] + c);
      return factor * ((totals[0] + totals[1]) + (totals[2] + totals[3]));
    };
  });
}

template <class T>
void maximum(const Tile<T>& tile, const Step& step) {
  if (tile.part) return;
  const Rows<T> a = tile[step.a];
  Vec<T> largest = load(a[0]);
  for (Index u = 1; u < step.a.size; ++u) {
    const Vec<T> next = load(a[u]);
    largest = (next > largest) | (next != next) ? next : largest;
  }
  clear(tile, step.out, {0, 1});
  store(tile[step.out].data, tile.first_lane() ? largest : Vec<T>{});
}

template <class T>
void route(const Tile<T>& tile, const Step& step) {
  const Rows<T> out = tile[step.out], a = tile[step.a];
  if (out.data != tile[step.addend].data) {
    add_rows(tile, step, [](Index) { return [](Index) { return Vec<T>{}; }; });
  }
  const Index length = tile.length(step.out);
  const Range range = tile.share(step.out.size);
  for (Index k = step.first; k < step.first + step.second; ++k) {
    const Route move = tile.list.routes()[k];
    if (move.to < range.begin || move.to >= range.end) continue;
    T *to = out[move.to], *from = a[move.from];
    for (Index c = 0; c < length; c += kWidth<T>) store(to + c, load(to + c) + load(from + c));
  }
}

}  // namespace sv::SV_TARGET::fused
