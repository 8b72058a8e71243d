// The chain and product rules over all lanes.
#pragma once

#include "fused/functions.h"
#include "fused/gpu/tile.h"

namespace sv::SV_TARGET::fused_gpu {

// The lanes of the two tangents that a lane is the pair of, or else zeros.
SV_HD Pair tangents_of(int lane, int inputs) {
  if (lane <= inputs) return {0, 0};
  const Pair pair = pair_at(lane - 1 - inputs, inputs);
  return {1 + pair.a, 1 + pair.b};
}

// The derivatives are those of f(scale * z + shift) in z.
template <class T>
SV_HD void tabulate(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a], firsts = tile[step.b];
  const Rows<T> seconds = tile.plane(step.b, 1), values = tile.plane(step.b, 2);
  const unsigned samples = box.across.size(), count = box.rows.size() * samples;
  for (unsigned e = thread; e < count; e += kThreads) {
    const int u = box.rows.begin + e / samples, sample = box.across.begin + e % samples;
    Affine<T> by{1, 0};
    if (step.second != kAbsent) by = affine<T, T>(tile.coefficients[step.second], tile.tensors, u);
    const T z = by.scale * a.from(sample)(u) + by.shift;
    fused::Derivatives<T> f{};
    fused::with_function<T>(step, [&](auto function) { f = function(z); });
    values(u, sample) = f.value;
    firsts(u, sample) = f.first * by.scale;
    seconds(u, sample) = f.second * by.scale * by.scale;
  }
}

template <class T, class Team>
SV_HD void activate(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  tabulate(team.lane, tile, step, box);
  team.sync();
  const Rows<T> a = tile[step.a], seconds = tile.plane(step.b, 1);
  fill(team.lane, tile, step, box, [&](int sample, int lane) {
    const Pair pair = tangents_of(lane, tile.call.layout.inputs);
    const Rows<T> z = a.from(sample), second = seconds.from(sample);
    const Rows<T> first = tile.plane(step.b, lane ? 0 : 2).from(sample);
    return [=](int u) {
      const T slope = first(u) * (lane ? z(u, lane) : T(1));
      return slope + (pair.a ? second(u) : T(0)) * (pair.a ? z(u, pair.a) : T(0)) *
                         (pair.a ? z(u, pair.b) : T(0));
    };
  });
}

// The second derivative of x * y that comes from their tangents.
template <class T>
SV_HD T crossed(const Rows<T>& x, const Rows<T>& y, int u, Pair lanes) {
  return x(u, lanes.a) * y(u, lanes.b) + y(u, lanes.a) * x(u, lanes.b);
}

template <class T>
SV_HD void multiply(int thread, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a], b = tile[step.b];
  fill(thread, tile, step, box, [&](int sample, int lane) {
    const Pair pair = tangents_of(lane, tile.call.layout.inputs);
    return [=, x = a.from(sample), y = b.from(sample)](int u) {
      const T slope = lane ? crossed(x, y, u, {0, lane}) : x(u) * y(u);
      return pair.a ? slope + crossed(x, y, u, pair) : slope;
    };
  });
}

}  // namespace sv::SV_TARGET::fused_gpu
