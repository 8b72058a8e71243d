// Sixteen bytes of neighbouring values, which a GPU lane loads or stores in one instruction.
#pragma once

#include "common/team.h"

namespace sv::SV_TARGET {

template <class T>
struct alignas(16) Packet {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];

  Packet() = default;
  SV_HD explicit Packet(T value) {
    for (T& each : values) each = value;
  }
  SV_HD friend Packet operator*(Packet a, Packet b) {
    for (int i = 0; i < kSize; ++i) a.values[i] *= b.values[i];
    return a;
  }
  SV_HD friend Packet operator+(Packet a, Packet b) {
    for (int i = 0; i < kSize; ++i) a.values[i] += b.values[i];
    return a;
  }
};

}  // namespace sv::SV_TARGET
