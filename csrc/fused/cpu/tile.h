// The layout of scratch memory, and one thread's view of the tile that it takes through the steps.
//
// A tile holds a power of two of samples, at most one vector's worth. In a full tile a vector is
// one lane of every sample; in a narrower one it spans several lanes. The columns of a row never
// mix, so whatever lies in a row's padding is harmless, and only the Grams mask it.
#pragma once

#include "fused/steps.h"
#include "common/simd.h"

namespace sv::SV_TARGET::fused {

using namespace fused_steps;

constexpr Index kGrain = kTableGrain;  // Threads share rows in such groups.

// The contraction keeps outputs times vectors of pairs in registers, over so many terms.
constexpr int kOutputsAtOnce = kVectorRegisters == 32 ? 12 : 6, kPairsAtOnce = 2;
constexpr Index kTermsAtOnce = kVectorRegisters == 32 ? 32 : 64;

// 0, 1, 2, ...
template <class T>
SV_HD Bits<T> positions() {
  Bits<T> position{};
  for (int i = 0; i < kWidth<T>; ++i) position[i] = i;
  return position;
}

// One vector of the pairs (a, b), (a, b + 1), ... All but `diagonal` count elements of a row.
struct Pair {
  int32_t left, right;  // The tangents a and b.
  int32_t lane;         // The pair (a, b) in a jet.
  int16_t length;       // What follows is padding.
  int16_t diagonal;     // Whether a == b.
};

// Lengths and offsets, in elements.
template <class T>
struct Layout {
  static constexpr Index kV = kWidth<T>;
  Index samples;
  Index jet_length, jet_pitch, cotangent_length, cotangent_pitch, result_pitch;
  Index pair_count = 0;
  Index coefficients, zeros, shared;              // Of the call, after the pairs.
  Index cotangents, tables, result, tile;         // Of a tile, after the jets.
  Index spare;                                    // Of a thread.

  Layout(const StepList& list, Index samples) : samples(samples) {
    const Index m = list.inputs, n = list.outputs;
    jet_length = round_up(list.jet_lanes * samples, kV);
    cotangent_length = round_up(n * samples, kV);
    // In a narrow tile, the last vector of pairs can overrun the row.
    jet_pitch = pitch(jet_length + (list.hessian == Hessian::kInJets && samples < kV) * kV);
    cotangent_pitch = pitch(cotangent_length);
    if (list.hessian != Hessian::kZero) {
      for (Index a = 0; a < m; ++a) pair_count += ceil_div((m - a) * samples, kV);
    }
    const Index pairs = round_up(pair_count, kPairsAtOnce);
    const bool contracts = list.hessian == Hessian::kContracted;
    result_pitch = pitch(contracts ? pairs * kV : round_up(m * samples, kV) + kV);

    coefficients = round_up(pairs * sizeof(Pair) / sizeof(T), kV);
    zeros = coefficients + round_up(list.coefficient_elements, kV);
    shared = zeros + larger(jet_pitch, cotangent_pitch) + kV;
    cotangents = list.jet_rows * jet_pitch;
    tables = cotangents + list.cotangent_rows * cotangent_pitch;
    result = tables + list.table_rows * samples + kPairsAtOnce * kV;  // Room to overread.
    tile = result + (list.cotangent_rows ? n * result_pitch : 0);
    const Index weights = kTermsAtOnce * kOutputsAtOnce * kV;
    spare = contracts ? weights + larger(n * folded_pitch(), result_pitch) : 0;
  }

  // Of the rows that the contraction folds a broadcast product into.
  Index folded_pitch() const { return round_up(jet_length, kPairsAtOnce * kV) + kV; }
  // An odd number of vectors, so that a column of rows falls on every set of the cache.
  static Index pitch(Index length) { return length < 4 * kV ? length : length | kV; }
};

template <class T>
struct Rows {
  T* data;
  Index stride;

  SV_HD T* operator[](Index row) const { return data + row * stride; }
};

// Loads one lane of the tile's samples, and repeats it to fill a vector.
template <class T>
struct Repeater {
  Bits<T> sample;

  explicit Repeater(Index samples) : sample(positions<T>() & Integer<T>(samples - 1)) {}
  SV_HD Vec<T> operator()(const T* lane) const {
#if defined(__AVX2__) && !defined(__clang__)
    return __builtin_shuffle(load(lane), sample);
#else
    Vec<T> repeated = load(lane);
    if (sample[kWidth<T> - 1] == kWidth<T> - 1) return repeated;
    for (int i = 0; i < kWidth<T>; ++i) repeated[i] = lane[sample[i]];
    return repeated;
#endif
  }
};

// Calls run(repeat). A full tile is spared the shuffle, which on Zen 3 costs four multiply-adds.
template <class T, class Run>
SV_HD void with_repeater(Index samples, const Run& run) {
  if (samples == kWidth<T>) run([](const T* lane) { return load(lane); });
  else run(Repeater<T>(samples));
}

struct Range {
  Index begin, end;
};

struct Call {
  const StepList& list;
  const Strided* tensors;
  Strided x, scale;
  Index end;  // Of the samples that this call takes.
  // The results of the whole batch, contiguous. The last two may be null.
  double *jacobian_gram, *hessian_gram, *trace;
  void* output;
};

template <class T>
struct Tile : Call {
  const Layout<T> layout;
  T *shared, *memory, *spare;
  Index part, parts;  // Of the threads that work on this tile together.
  Index first;        // The first sample.

  Rows<T> operator[](const Block& block) const {
    const auto rows = [&](Index start, Index pitch) {
      return Rows<T>{memory + start + block.offset * pitch, block.size == 1 ? 0 : pitch};
    };
    switch (block.arena) {
      case Arena::kJets: return rows(0, layout.jet_pitch);
      case Arena::kCotangents: return rows(layout.cotangents, layout.cotangent_pitch);
      case Arena::kTables: return rows(layout.tables, layout.samples);
      default: return {shared + layout.zeros, 0};
    }
  }
  // Plane 0 of a table is f', 1 is f'' and 2 is f.
  Rows<T> plane(Block table, Index plane) const {
    table.offset += plane * round_up(table.size, kGrain);
    return (*this)[table];
  }
  Index length(const Block& block) const {
    return block.arena == Arena::kJets ? layout.jet_length : layout.cotangent_length;
  }
  Rows<T> result() const { return {memory + layout.result, layout.result_pitch}; }
  Pair* pairs() const { return reinterpret_cast<Pair*>(shared); }
  T* scales(Index coefficients) const {
    return shared + layout.coefficients + list.coefficients()[coefficients].offset;
  }
  Index live_samples() const { return smaller(layout.samples, end - first); }
  Repeater<T> repeater() const { return Repeater<T>(layout.samples); }
  Bits<T> first_lane() const { return first_lanes<T>(layout.samples); }

  // This thread's part of [0, size).
  Range share(Index size, Index grain = kGrain) const {
    if (parts == 1) return {0, size};
    const auto edge = [&](Index k) { return smaller(round_up(size * k / parts, grain), size); };
    return {edge(part), edge(part + 1)};
  }
};

}  // namespace sv::SV_TARGET::fused
