// A warp's product of 16 lines of a stage with 8 others. The thread at (group, place) of its 8 x 4
// holds the sums of rows group and group + 8, in columns 2 * place and 2 * place + 1.
#pragma once

#include "common/packet.h"
#include "fused/gpu/layout.h"

namespace sv::SV_TARGET::fused_gpu {

// One line of a stage.
template <class T>
struct Line {
  static constexpr int kPackets = 8, kDepth = kPackets * Packet<T>::kSize;
  Packet<T> packets[kPackets], padding;
};
static_assert(sizeof(Line<float>) == kLineBytes && sizeof(Line<double>) == kLineBytes);

#if __CUDA_ARCH__ >= 800

// The tensor cores. Each thread supplies a quarter of a line; the order within a sum is free.
template <class T>
struct Quarter {
  static constexpr int kSize = 2 * Packet<T>::kSize;
  Packet<T> packets[2];

  __device__ Quarter(const Line<T>& line, int place)
      : packets{line.packets[2 * place], line.packets[2 * place + 1]} {}
  __device__ T operator[](int k) const {
    return packets[k / Packet<T>::kSize].values[k % Packet<T>::kSize];
  }
};

// A float32 as the sum of two TF32 numbers. Three of their four products keep its accuracy.
struct Split {
  unsigned high, low;

  Split() = default;
  __device__ explicit Split(float x) : high((__float_as_uint(x) + 0x1000) & 0xffffe000) {
    low = __float_as_uint(x - __uint_as_float(high));
  }
};

__device__ __forceinline__ void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2,
                                    unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma(double& first, double& second, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(first), "+d"(second)
      : "d"(a), "d"(b));
}

template <class T>
class WarpProduct;

template <>
class WarpProduct<float> {
  const int group, place;
  Split top[8], bottom[8];

 public:
  __device__ WarpProduct(const Line<float>* rows, int group, int place)
      : group(group), place(place) {
    const Quarter<float> upper(rows[group], place), lower(rows[group + 8], place);
    SV_UNROLL
    for (int k = 0; k < 8; ++k) top[k] = Split(upper[k]), bottom[k] = Split(lower[k]);
  }

  // Tensor cores round towards zero, so their sums are kept short and are added up outside.
  __device__ void add(float (&sums)[4], const Line<float>* columns) const {
    const Quarter<float> right(columns[group], place);
    float large[4] = {}, small[4] = {}, other[4] = {};
    SV_UNROLL
    for (int k = 0; k < 8; k += 2) {
      const Split a = top[k], b = bottom[k], c = top[k + 1], d = bottom[k + 1];
      const Split p(right[k]), q(right[k + 1]);
      mma(large, a.high, b.high, c.high, d.high, p.high, q.high);
      mma(small, a.low, b.low, c.low, d.low, p.high, q.high);
      mma(other, a.high, b.high, c.high, d.high, p.low, q.low);
    }
    SV_UNROLL
    for (int e = 0; e < 4; ++e) sums[e] += large[e] + (small[e] + other[e]);
  }
};

template <>
class WarpProduct<double> {
  const int group, place;
  const Quarter<double> top, bottom;

 public:
  __device__ WarpProduct(const Line<double>* rows, int group, int place)
      : group(group), place(place), top(rows[group], place), bottom(rows[group + 8], place) {}

  __device__ void add(double (&sums)[4], const Line<double>* columns) const {
    const Quarter<double> right(columns[group], place);
    SV_UNROLL
    for (int k = 0; k < 4; ++k) {
      mma(sums[0], sums[1], top[k], right[k]);
      mma(sums[2], sums[3], bottom[k], right[k]);
    }
  }
};

#else

template <class T>
class WarpProduct {
  const Line<T>* const rows;
  const int place;

 public:
  SV_HD WarpProduct(const Line<T>* rows, int group, int place) : rows(rows + group), place(place) {}

  SV_HD void add(T (&sums)[4], const Line<T>* columns) const {
    for (int k = 0; k < Line<T>::kPackets; ++k) {
      SV_UNROLL
      for (int e = 0; e < 4; ++e) {
        const Packet<T> a = rows[e / 2 * 8].packets[k], b = columns[2 * place + e % 2].packets[k];
        SV_UNROLL
        for (int i = 0; i < Packet<T>::kSize; ++i) sums[e] += a.values[i] * b.values[i];
      }
    }
  }
};

#endif

}  // namespace sv::SV_TARGET::fused_gpu
