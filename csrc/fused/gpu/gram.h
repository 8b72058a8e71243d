// The results of a tile: both Grams and the Hessian's trace, summed in float64, and the output.
#pragma once

#include "fused/gpu/tile.h"

namespace sv::SV_TARGET::fused_gpu {

// Spare memory holds a partial sum for each thread, and then a number for each sample of the box.
constexpr int kMostSamples = kThreads;
constexpr int kRowSpareBytes = (kThreads + kMostSamples) * sizeof(double);

// One sample's derivatives: a vector of them for each output.
template <class T>
struct Vectors {
  const T* data;
  int output_stride, stride;

  SV_HD double operator()(int output, int k) const {
    return data[output * output_stride + k * stride];
  }
  // This seat's share of the sum.
  SV_HD double dot(Pair outputs, Range range, const Seat& seat) const {
    double total = 0;
    SV_UNROLL_BY(8)
    for (int k = range.begin + seat.slot; k < range.end; k += seat.slots) {
      total += (*this)(outputs.a, k) * (*this)(outputs.b, k);
    }
    return total;
  }
};

// 0, or NaN if the sample's input or output is not finite, which a saturated or piecewise linear
// unit would otherwise hide.
template <class T>
SV_HD T spoil_of(const Tile<T>& tile, int sample) {
  const Call<T>& call = tile.call;
  const Rows<T> values = tile[call.result].from(sample);
  T zero = 0;
  for (int a = 0; a < call.layout.inputs; ++a) zero += 0 * element<T>(call.x, tile.first + sample, a);
  for (int i = 0; i < call.layout.outputs; ++i) zero += 0 * values(i);
  return zero;
}

// Calls write(sample, outputs, total, spoil) for each entry of the box. The total is the sum of
// share(sample, outputs, seat) over the threads that take the entry, which are several if entries
// are few.
template <class T, class Team, class Share, class Write>
SV_HD void sum_entries(const Team& team, const Tile<T>& tile, Box box, const Share& share,
                       const Write& write) {
  double *shares = static_cast<double*>(tile.spare), *spoils = shares + kThreads;
  if (team.lane < box.across.size()) spoils[team.lane] = spoil_of(tile, box.across.begin + team.lane);
  const unsigned entries = box.rows.size(), count = entries * box.across.size();
  const Seat seat(team.lane, count);
  for (unsigned e = seat.column, round = 0; e < count; e += seat.width, ++round) {
    const int s = e / entries, sample = box.across.begin + s;
    const Pair outputs = pair_at(box.rows.begin + e % entries, tile.call.layout.outputs);
    double total = seat.slot < seat.slots ? share(sample, outputs, seat) : 0;
    if (round == 0) {  // Every thread comes here. If threads share entries, there is no other round.
      shares[team.lane] = total;
      team.sync();
    }
    if (seat.slot > 0) return;
    for (int slot = 1; slot < seat.slots; ++slot) total += shares[slot * seat.width + seat.column];
    write(sample, outputs, total + spoils[s], spoils[s]);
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
  const auto share = [&](int sample, Pair outputs, const Seat& seat) {
    const Vectors<T> slopes{&a.from(sample, forward)(0), forward ? a.pitch : 1,
                            forward ? 1 : a.pitch};
    if (forward || !scale.data) return slopes.dot(outputs, {0, m}, seat);
    double total = 0;
    for (int k = seat.slot; k < m; k += seat.slots) {
      const double factor = element<T>(scale, k);
      total += (factor * slopes(outputs.a, k)) * (factor * slopes(outputs.b, k));
    }
    return total;
  };
  sum_entries(team, tile, box, share, [&](int sample, Pair outputs, double total, double) {
    write_entry(tile, tile.call.jacobian_gram, sample, outputs, total);
  });
}

template <class T, class Team>
SV_HD void finish(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  const Call<T>& call = tile.call;
  const int pairs = call.layout.pairs, diagonal = least(call.layout.inputs, pairs);
  const bool in_jets = call.hessian == Hessian::kInJets;
  const Rows<T> result = tile[step.a], rows = in_jets ? result : tile.hessian();
  const auto bends_of = [&](int sample) {
    return Vectors<T>{&rows.from(sample, in_jets ? 1 + diagonal : 0)(0), in_jets ? rows.pitch : 1,
                      in_jets ? 1 : rows.pitch};
  };
  const auto share = [&](int sample, Pair outputs, const Seat& seat) {
    const Vectors<T> bends = bends_of(sample);
    return bends.dot(outputs, {0, diagonal}, seat) + 2 * bends.dot(outputs, {diagonal, pairs}, seat);
  };
  sum_entries(team, tile, box, share, [&](int sample, Pair outputs, double total, double spoil) {
    write_entry(tile, call.hessian_gram, sample, outputs, total);
    if (outputs.a != outputs.b) return;
    const Index place = (tile.first + sample) * call.layout.outputs + outputs.a;
    if (call.output) call.output[place] = result.from(sample)(outputs.a);
    if (!call.trace) return;
    double trace = spoil;
    for (int k = 0; k < diagonal; ++k) trace += bends_of(sample)(outputs.a, k);
    call.trace[place] = trace;
  });
}

}  // namespace sv::SV_TARGET::fused_gpu
