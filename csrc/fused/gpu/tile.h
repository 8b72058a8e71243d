// A team's view of a tile, and the way in which its threads share a part of a block.
#pragma once

#include "fused/gpu/layout.h"

namespace sv::SV_TARGET::fused_gpu {

SV_HD constexpr int least(int a, int b) { return a < b ? a : b; }

// Hides where a number came from. Otherwise the compiler works out all that follows from it ahead
// of a loop, and holds more than fits in registers.
template <class Number>
SV_HD Number afresh(Number number) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(number));
#endif
  return number;
}

struct Range {
  int begin, end;

  SV_HD int size() const { return end - begin; }
};

// The part of a step that one team does. `extent` in body.h says what the axes count.
struct Box {
  Range rows, across;
};

// Unsigned offsets from the tile's start make an address in one instruction.
template <class T>
struct Rows {
  T* memory;
  unsigned start;
  int pitch;  // 0 repeats one row
  int lanes;  // 0 for an absent block

  SV_HD Rows from(int sample, int lane = 0) const {
    return {memory, start + sample * lanes + lane, pitch, lanes};
  }
  SV_HD T& operator()(int row, int column = 0) const { return memory[start + row * pitch + column]; }
};

template <class T>
struct Call {
  Layout layout;
  Hessian hessian;
  Block result;  // The network's output.
  const Route* routes;
  Strided x, scale;
  Index batch;
  // The results of the whole batch, contiguous. The last two may be null.
  double *jacobian_gram, *hessian_gram, *trace;
  T* output;
};

template <class T>
struct Tile {
  const Call<T>& call;
  const Coefficients* coefficients;
  const Strided* tensors;
  T* memory;
  void* spare;  // In shared memory.
  Index first;  // The first sample.

  SV_HD Rows<T> operator[](const Block& block) const {
    const Layout& layout = call.layout;
    int start = 0, pitch = 0, lanes = 0;
    if (block.arena == Arena::kJets) {
      pitch = layout.jet_pitch, lanes = layout.jet_lanes;
    } else if (block.arena == Arena::kCotangents) {
      start = layout.cotangents, pitch = layout.cotangent_pitch, lanes = layout.outputs;
    } else if (block.arena == Arena::kTables) {
      start = layout.tables, pitch = layout.samples, lanes = 1;
    }
    return {memory, unsigned(start + int(block.offset) * pitch), block.size == 1 ? 0 : pitch, lanes};
  }
  // Plane 0 of a table is f', 1 is f'' and 2 is f.
  SV_HD Rows<T> plane(Block table, int plane) const {
    table.offset += plane * ((table.size + kTableGrain - 1) & -kTableGrain);
    return (*this)[table];
  }
  // What the sweep contracts: a row for each pair, with a lane for each output.
  SV_HD Rows<T> hessian() const {
    const Layout& layout = call.layout;
    return {memory, unsigned(layout.hessian), layout.cotangent_pitch, layout.outputs};
  }
  SV_HD int samples() const { return smaller(call.layout.samples, call.batch - first); }
};

struct Pair {
  int a, b;
};

// The pairs a <= b < size in order: the diagonal, then (0, 1), (0, 2), (1, 2), (0, 3) and so on.
SV_HD Pair pair_at(int position, int size) {
  if (position < size) return {position, position};
  const unsigned rest = position - size;
  unsigned b = 0.5f + std::sqrt(0.25f + 2.0f * rest);  // Rounding can leave this one off.
  b -= b * (b - 1) / 2 > rest;
  b += b * (b + 1) / 2 <= rest;
  return {int(rest - b * (b - 1) / 2), int(b)};
}

// Threads lie along a row, and as many rows are taken at once as they cover.
struct Seat {
  int width, column, slots, slot;

  SV_HD Seat(int thread, int columns)
      : width(least(columns, kThreads)),
        column(unsigned(thread) % width),
        slots(unsigned(kThreads) / width),
        slot(unsigned(thread) / width) {}
};

constexpr int kRowsAtOnce = 4;

// out(u, column) = addend(u, column) + term(u), where term = make(sample, lane). Several rows are
// read before any is written, so that the loads overlap. `out` may be the addend or an operand.
template <class T, class Make>
SV_HD void fill(int thread, const Tile<T>& tile, const Step& step, Box box, const Make& make) {
  const Rows<T> out = tile[step.out], addend = tile[step.addend];
  const int first = box.across.begin * out.lanes, end = box.across.end * out.lanes;
  const Seat seat(thread, end - first);
  if (seat.slot >= seat.slots) return;
  for (int column = first + seat.column; column < end; column += seat.width) {
    const int sample = unsigned(column) / out.lanes;
    const auto term = make(sample, column - sample * out.lanes);
    for (int u = box.rows.begin + seat.slot; u < box.rows.end; u += kRowsAtOnce * seat.slots) {
      T values[kRowsAtOnce];
      SV_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = u + i * seat.slots < box.rows.end ? u + i * seat.slots : u;
        values[i] = (addend.lanes ? addend(row, column) : T(0)) + term(row);
      }
      SV_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        if (u + i * seat.slots < box.rows.end) out(u + i * seat.slots, column) = values[i];
      }
    }
  }
}

}  // namespace sv::SV_TARGET::fused_gpu
