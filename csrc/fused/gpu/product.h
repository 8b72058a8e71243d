// A team's matrix product, a stage of depth at a time. While the warps multiply one stage in shared
// memory, the next is on its way to registers.
#pragma once

#include "fused/gpu/tile.h"
#include "fused/gpu/warp.h"

namespace sv::SV_TARGET::fused_gpu {

// Brings an operand's lines to a stage. `operand.place(line)` says where one is, and
// `operand(place, k, i)` gives its value at depth k + i. Neighbouring threads read neighbouring
// lines. If the operand is contiguous `along` its depth, they read neighbouring depths instead, and
// that call gives the value at depth k of the i-th line after the one at `place`.
//
// Past its edges an operand may give anything, so no load needs a condition.
template <class T, int Lines, class Operand>
class Feeder {
  static constexpr int kPacket = Packet<T>::kSize, kDepth = Line<T>::kDepth, kHeld = Lines / 32;
  const Operand operand;
  const int lines, line, k;
  unsigned places[kHeld];
  Packet<T> held[kHeld];

 public:
  SV_HD Feeder(unsigned thread, const Operand& operand, Range range)
      : operand(operand),
        lines(range.size()),
        line(operand.along ? thread / kDepth * kPacket : thread % 32),
        k(operand.along ? thread % kDepth : thread / 32 * kPacket) {
    SV_UNROLL
    for (int j = 0; j < kHeld; ++j) {
      places[j] = operand.place(least(range.begin + line + 32 * j, range.end - 1));
      held[j] = Packet<T>(0);
    }
  }

  SV_HD void fetch(int start) {
    SV_UNROLL
    for (int j = 0; j < kHeld; ++j) {
      if (j > 0 && 32 * j >= lines) break;
      const unsigned place = afresh(places[j]);
      SV_UNROLL
      for (int i = 0; i < kPacket; ++i) held[j].values[i] = operand(place, start + k, i);
    }
  }

  // What lies past `depth` becomes zero.
  SV_HD void put(Line<T>* stage, int depth) {
    if (depth < kDepth) {
      SV_UNROLL
      for (int i = 0; i < kPacket; ++i) {
        const bool inside = k + (operand.along ? 0 : i) < depth;
        SV_UNROLL
        for (int j = 0; j < kHeld; ++j) held[j].values[i] = inside ? held[j].values[i] : T(0);
      }
    }
    if (operand.along) {
      SV_UNROLL
      for (int e = 0; e < kHeld * kPacket; ++e) {
        const int j = e / kPacket, i = e % kPacket;
        reinterpret_cast<T*>(stage + line + 32 * j + i)[k] = held[j].values[i];
      }
    } else {
      SV_UNROLL
      for (int j = 0; j < kHeld; ++j) stage[line + 32 * j].packets[unsigned(k) / kPacket] = held[j];
    }
  }
};

// What a product starts from. Either part may be absent.
template <class T>
struct Start {
  Rows<T> addend;
  Strided bias;     // A number for each row,
  unsigned biased;  // for those columns of the box whose bits are set.
};

// out(row, column) = the start + the sum over the depth of left's row times right's column.
// The box has at most kStageRows rows and kStageColumns columns.
template <class T, class Team, class Left, class Right>
SV_HD void multiply_box(const Team& team, void* spare, Box box, int depth, const Left& left,
                        const Right& right, const Start<T>& start, Rows<T> out) {
  constexpr int kTiles = kStageColumns / 8;
  Line<T>*const rows = static_cast<Line<T>*>(spare), *const columns = rows + kStageRows;
  const unsigned thread = afresh(team.lane);
  Feeder<T, kStageRows, Left> row_feeder(thread, left, box.rows);
  Feeder<T, kStageColumns, Right> column_feeder(thread, right, box.across);
  row_feeder.fetch(0);
  column_feeder.fetch(0);

  // A warp takes 16 rows. Where that leaves warps over, they share the tiles of 8 columns.
  const int height = box.rows.size(), width = box.across.size();
  const int sharing = height > 64 ? 0 : height > 32 ? 1 : 2;  // as a power of two
  const int warp = thread / 32, group = thread / 4 % 8, place = thread % 4;
  const int top = 16 * (warp >> sharing), side = 8 * (warp & ((1 << sharing) - 1));
  const int stride = 8 << sharing;
  const auto row_of = [&](int e) { return top + group + e / 2 * 8; };
  const auto column_of = [&](int j, int e) { return side + j * stride + 2 * place + e % 2; };

  T sums[kTiles][4] = {};
  if (start.addend.lanes) {
    SV_UNROLL
    for (int e = 0; e < 4 * kTiles; ++e) {
      sums[e / 4][e % 4] = start.addend(box.rows.begin + least(row_of(e % 4), height - 1),
                                        box.across.begin + least(column_of(e / 4, e), width - 1));
    }
  }
  if (start.biased) {
    SV_UNROLL
    for (int e = 0; e < 4 * kTiles; ++e) {
      const T bias = element<T>(start.bias, box.rows.begin + least(row_of(e % 4), height - 1));
      sums[e / 4][e % 4] += start.biased >> column_of(e / 4, e) % 32 & 1 ? bias : T(0);
    }
  }
  for (int done = 0; done < depth;) {
    row_feeder.put(rows, depth - done);
    column_feeder.put(columns, depth - done);
    team.sync();
    done += Line<T>::kDepth;
    if (done < depth) {
      row_feeder.fetch(done);
      column_feeder.fetch(done);
    }
    if (top < height) {
      const unsigned within = afresh(thread);
      const WarpProduct<T> product(rows + top, within / 4 % 8, within % 4);
      const int step = 8 << afresh(sharing), room = width - side;
      const Line<T>* first = columns + side;
      SV_UNROLL
      for (int j = 0; j < kTiles; ++j) {
        if (j * step < room) product.add(sums[j], first + j * step);
      }
    }
    team.sync();
  }

  const int row = top + afresh(thread) / 4 % 8, column = side + 2 * (afresh(thread) % 4);
  T* const upper = &out(box.rows.begin + least(row, height - 1), box.across.begin);
  T* const lower = &out(box.rows.begin + least(row + 8, height - 1), box.across.begin);
  SV_UNROLL
  for (int j = 0; j < kTiles; ++j) {
    if (side + j * stride >= width) break;
    SV_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int c = column + j * stride + e % 2;
      if (row + e / 2 * 8 < height && c < width) (e < 2 ? upper : lower)[c] = sums[j][e];
    }
  }
}

// Calls run(part) for parts of the box that each fit a stage.
template <class Run>
SV_HD void in_stages(Box box, const Run& run) {
  for (int row = box.rows.begin; row < box.rows.end; row += kStageRows) {
    for (int column = box.across.begin; column < box.across.end; column += kStageColumns) {
      run(Box{{row, least(row + kStageRows, box.rows.end)},
              {column, least(column + kStageColumns, box.across.end)}});
    }
  }
}

}  // namespace sv::SV_TARGET::fused_gpu
