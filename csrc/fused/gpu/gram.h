// The results of a tile: both Grams and the Hessian's trace, summed in float64, and the output.
// A thread takes one entry of one sample, and its mirror image.
#pragma once

#include "fused/gpu/tile.h"

namespace sv::SV_TARGET::fused_gpu {

constexpr int kMostSamples = kSpareBytes / sizeof(double);  // of a box

// One sample's derivatives: a vector of them for each output.
template <class T>
struct Vectors {
  const T* data;
  int output_stride, stride;

  SV_HD double operator()(int output, int k) const {
    return data[output * output_stride + k * stride];
  }
  SV_HD double dot(Pair outputs, int begin, int end) const {
    double total = 0;
    SV_UNROLL_BY(8)
    for (int k = begin; k < end; ++k) total += (*this)(outputs.a, k) * (*this)(outputs.b, k);
    return total;
  }
};

// Calls run(sample, outputs, spoil) for each entry. `spoil` is 0, or NaN if the sample's input or
// output is not finite, which a saturated or piecewise linear unit would otherwise hide.
template <class T, class Team, class Run>
SV_HD void for_each_entry(const Team& team, const Tile<T>& tile, Box box, const Run& run) {
  const Layout& layout = tile.call.layout;
  double* spoils = static_cast<double*>(tile.spare);
  for (int s = team.lane; s < box.across.size(); s += kThreads) {
    const int sample = box.across.begin + s;
    const Rows<T> values = tile[tile.call.result].from(sample);
    T zero = 0;
    for (int a = 0; a < layout.inputs; ++a) zero += 0 * element<T>(tile.call.x, tile.first + sample, a);
    for (int i = 0; i < layout.outputs; ++i) zero += 0 * values(i);
    spoils[s] = zero;
  }
  team.sync();
  const unsigned entries = box.rows.size(), count = entries * box.across.size();
  for (unsigned e = team.lane; e < count; e += kThreads) {
    const int s = e / entries;
    run(box.across.begin + s, pair_at(box.rows.begin + e % entries, layout.outputs), spoils[s]);
  }
}

template <class T>
SV_HD void write_entry(const Tile<T>& tile, double* grams, int sample, Pair outputs, double value) {
  const Index n = tile.call.layout.outputs;
  double* gram = grams + (tile.first + sample) * n * n;
  gram[outputs.a * n + outputs.b] = gram[outputs.b * n + outputs.a] = value;
}

template <class T, class Team>
SV_HD void jacobian(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  const Rows<T> a = tile[step.a];
  const int m = tile.call.layout.inputs;
  const bool forward = step.a.arena == Arena::kJets;
  const Strided scale = tile.call.scale;
  for_each_entry(team, tile, box, [&](int sample, Pair outputs, double spoil) {
    const Vectors<T> slopes{&a.from(sample, forward)(0), forward ? a.pitch : 1,
                            forward ? 1 : a.pitch};
    double total = 0;
    if (forward || !scale.data) {
      total = slopes.dot(outputs, 0, m);
    } else {
      for (int k = 0; k < m; ++k) {
        const double factor = element<T>(scale, k);
        total += (factor * slopes(outputs.a, k)) * (factor * slopes(outputs.b, k));
      }
    }
    write_entry(tile, tile.call.jacobian_gram, sample, outputs, total + spoil);
  });
}

template <class T, class Team>
SV_HD void finish(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  const Call<T>& call = tile.call;
  const int pairs = call.layout.pairs, diagonal = least(call.layout.inputs, pairs);
  const bool in_jets = call.hessian == Hessian::kInJets;
  const Rows<T> result = tile[step.a], rows = in_jets ? result : tile.hessian();
  for_each_entry(team, tile, box, [&](int sample, Pair outputs, double spoil) {
    const Vectors<T> bends{&rows.from(sample, in_jets ? 1 + diagonal : 0)(0),
                           in_jets ? rows.pitch : 1, in_jets ? 1 : rows.pitch};
    const double total = bends.dot(outputs, 0, diagonal) + 2 * bends.dot(outputs, diagonal, pairs);
    write_entry(tile, call.hessian_gram, sample, outputs, total + spoil);
    if (outputs.a != outputs.b) return;
    const Index place = (tile.first + sample) * call.layout.outputs + outputs.a;
    if (call.output) call.output[place] = result.from(sample)(outputs.a);
    if (!call.trace) return;
    double trace = spoil;
    for (int k = 0; k < diagonal; ++k) trace += bends(outputs.a, k);
    call.trace[place] = trace;
  });
}

}  // namespace sv::SV_TARGET::fused_gpu
