// Where a tile's blocks lie on a GPU. A row is [sample of the tile][lane].
//
// A resident tile lies in the shared memory of the team that takes it through every step. A
// stepwise tile lies in global memory, and the whole GPU takes it through one step in each launch.
#pragma once

#include "fused/steps.h"

namespace sv::SV_TARGET::fused_gpu {

using namespace fused_steps;

constexpr int kThreads = 256;

// A stage of a matrix product has a line for each of its rows and columns. A line is 128 bytes of
// depth and 16 of padding, with which eight neighbouring lines cover all banks.
constexpr int kStageRows = 128, kStageColumns = 32, kLineBytes = 144;
constexpr int kSpareBytes = (kStageRows + kStageColumns) * kLineBytes;

// So many tensors fit among a launch's 4 KB of parameters.
constexpr int kTensorsAtOnce = 150;

// Lengths and offsets, in elements. A tile has fewer than 2^31, so the kernels count in int.
template <class Count>
struct LayoutOf {
  Count inputs, outputs, jet_lanes, pairs;
  Count samples, jet_pitch, cotangent_pitch;
  Count cotangents, tables, hessian, size;  // The jets come first.

  LayoutOf(const StepList& list, Count samples, bool resident)
      : inputs(list.inputs), outputs(list.outputs), jet_lanes(list.jet_lanes), samples(samples) {
    // An odd pitch spreads a column over the banks. In global memory, rows start on a sector.
    const auto pitch = [=](Index length) { return resident ? length | 1 : round_up(length, 8); };
    pairs = list.hessian == Hessian::kZero ? 0 : list.inputs * (list.inputs + 1) / 2;
    jet_pitch = pitch(jet_lanes * samples);
    cotangent_pitch = pitch(outputs * samples);
    cotangents = list.jet_rows * jet_pitch;
    tables = cotangents + list.cotangent_rows * cotangent_pitch;
    hessian = tables + list.table_rows * samples;
    size = hessian + (list.hessian == Hessian::kContracted ? pairs * cotangent_pitch : 0);
  }
};
using Layout = LayoutOf<int>;

// All of a step list but its routes.
inline Index list_bytes(const StepList& list) {
  return reinterpret_cast<const char*>(list.routes()) - reinterpret_cast<const char*>(&list);
}

// A team's shared memory: its spare memory, the list, the tensors' entries, and the tile.
inline Index resident_bytes(const StepList* list, Index tensors, Index samples, Index itemsize) {
  if (tensors > kTensorsAtOnce) return INT64_MAX;
  return kSpareBytes + list_bytes(*list) + tensors * sizeof(Strided) +
         LayoutOf<Index>(*list, samples, true).size * itemsize;
}

inline Index table_bytes(Index tensors) { return round_up(tensors * sizeof(Strided), 128); }

// The workspace in global memory: the tensors' entries, and the tile. What the kernels cannot index
// takes INT64_MAX bytes.
inline Index stepwise_bytes(const StepList* list, Index tensors, Index samples, Index itemsize) {
  const Index size = LayoutOf<Index>(*list, samples, false).size;
  for (const Step* step = list->steps(); step < list->steps() + list->step_count; ++step) {
    if (step->op == Op::kLinear && step->out.size * step->a.size > INT32_MAX) return INT64_MAX;
  }
  return size > INT32_MAX / 2 ? INT64_MAX : table_bytes(tensors) + size * itemsize;
}

}  // namespace sv::SV_TARGET::fused_gpu
