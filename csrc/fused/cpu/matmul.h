// A linear layer, or its transpose, as one matrix product over all lanes of a tile.
// Weights are broadcast from where they lie, so nothing is packed and any strides will do.
#pragma once

#include "fused/cpu/tile.h"

namespace sv::SV_TARGET::fused {

// out[r] = addend[r] + the sum over k < depth of left(r, k) * right[k].
template <class T>
struct Product {
  Rows<T> out, addend, right;
  const T* left;
  Index row_stride, depth_stride, depth;
};

// Keeps Height x Vectors sums in registers.
template <class T, int Height, int Vectors>
__attribute__((noinline)) void multiply_rows(const Product<T>& product, Range range) {
  constexpr int kV = kWidth<T>;
  constexpr Index kLine = 64 / sizeof(T);
  const Product<T> p = product;
  for (Index row = range.begin; row < range.end; row += Height) {
    Index offsets[Height];  // Rows past the end repeat the last, and are not stored.
    SV_UNROLL
    for (int r = 0; r < Height; ++r) offsets[r] = smaller(r, range.end - 1 - row) * p.row_stride;
    const T *left = p.left + row * p.row_stride, *right = p.right.data;
    SV_UNROLL
    for (int r = 0; r < Height; ++r) {
      __builtin_prefetch(p.addend[row + r]);
      __builtin_prefetch(p.addend[row + r] + Vectors * kV - 1);
    }
    Vec<T> sums[Height][Vectors] = {};
    Index remaining = p.depth;
    do {
      Vec<T> columns[Vectors];
      SV_UNROLL
      for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * kV);
      SV_UNROLL
      for (int r = 0; r < Height; ++r) {
        Vec<T> factor = splat(left[offsets[r]]);
        if (Vectors > 1) keep_in_register(factor);
        SV_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * columns[v];
      }
      __builtin_prefetch(left + 2 * kLine, 0, 2);  // In a transpose, a later pass's weights.
      left += p.depth_stride;
      right += p.right.stride;
    } while (--remaining);
    T *to = p.out[row], *base = p.addend[row];
    SV_UNROLL
    for (int r = 0; r < Height; ++r, to += p.out.stride, base += p.addend.stride) {
      if (row + r >= range.end) break;
      SV_UNROLL
      for (int v = 0; v < Vectors; ++v) store(to + v * kV, sums[r][v] + load(base + v * kV));
    }
  }
}

constexpr int kMostVectors = kVectorRegisters == 32 ? 5 : 3;

template <class T>
void multiply_panel(const Product<T>& product, Range range, Index vectors) {
  with_constant<kMostVectors>(vectors, [&](auto count) {
    constexpr int kVectors = count(), kHeight = (kVectorRegisters - 1 - kVectors) / kVectors;
    multiply_rows<T, smaller(8, kHeight), kVectors>(product, range);
  });
}

// Rows that straddle cache lines crowd the cache; on Zen 3 this copy gains a tenth to a half.
template <class T>
Rows<T> packed(Rows<T> rows, Index depth, Index vectors, T* to) {
  const Rows<T> copy{to, vectors * kWidth<T>};
  with_constant<kMostVectors>(vectors, [&](auto count) {
    constexpr Index kLength = count() * kWidth<T>;
    for (Index k = 0; k < depth; ++k) {
      SV_UNROLL
      for (Index c = 0; c < kLength; c += kWidth<T>) store(copy[k] + c, load(rows[k] + c));
    }
  });
  return copy;
}

template <class T>
void matmul(const Tile<T>& tile, const Step& step) {
  constexpr Index kV = kWidth<T>;
  constexpr Index kPanelBytes = kVectorBytes == 64 ? 30 << 10 : 24 << 10;  // To stay in cache.
  constexpr Index kStridedDepth = 128;  // Each such weight holds a cache line of its own.
  constexpr Index kRowsWorthPacking = 96;
  alignas(64) T panel[kPanelBytes / sizeof(T)];
  const Rows<T> out = tile[step.out], a = tile[step.a], addend = tile[step.addend];
  const Strided weight = tile.tensors[step.first];
  const bool forward = step.op == Op::kLinear;
  const Index row_stride = forward ? weight.row_stride : weight.column_stride;
  const Index depth_stride = forward ? weight.column_stride : weight.row_stride;
  const Index length = tile.length(step.out), depth = step.a.size;
  const Index vectors = forward ? ceil_div(step.third * tile.layout.samples, kV) : length / kV;
  const Range range = tile.share(step.out.size);

  for (Index panels = ceil_div(vectors, kMostVectors), done = 0; panels; --panels) {
    const Index count = ceil_div(vectors - done, panels), column = done * kV;
    const Index fitting = kPanelBytes / (count * kVectorBytes);
    const Index most = depth_stride == 1 ? fitting : smaller(fitting, kStridedDepth);
    const Index slab = ceil_div(depth, ceil_div(depth, most));
    const bool pack = kVectorBytes < 64 && a.stride > count * kV &&
                      range.end - range.begin >= kRowsWorthPacking;
    for (Index k = 0; k < depth; k += slab) {
      const Index rows = smaller(slab, depth - k);
      const Rows<T> base = k ? out : addend, right{a[k] + column, a.stride};
      multiply_panel<T>({{out.data + column, out.stride},
                         {base.data + column, base.stride},
                         pack ? packed(right, rows, count, panel) : right,
                         static_cast<const T*>(weight.data) + k * depth_stride,
                         row_stride,
                         depth_stride,
                         rows},
                        range, count);
    }
    done += count;
  }
  if (!forward) return;
  const Bits<T> value = tile.first_lane();
  for (Index u = range.begin; u < range.end; ++u) {
    for (Index c = vectors * kV; c < length; c += kV) store(out[u] + c, load(addend[u] + c));
    if (step.second == kAbsent) continue;
    const Vec<T> head = load(out[u]);
    store(out[u], value ? head + element<T>(tile.tensors[step.second], u) : head);
  }
}

}  // namespace sv::SV_TARGET::fused
