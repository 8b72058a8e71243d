// The CUDA launcher. It runs on torch's current stream and never waits for the device.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/team.h"

namespace sv::SV_TARGET {

// Up to 32 lanes are part of a warp, and several teams share a block. More are a whole block.
template <int Lanes>
struct CudaTeam {
  static_assert(Lanes > 0 && Lanes <= 1024 && (Lanes & (Lanes - 1)) == 0);
  static constexpr int lanes = Lanes;
  static constexpr int warp_lanes = Lanes < 32 ? Lanes : 32;
  int lane;
  unsigned mask;

  SV_HD void sync() const {
#ifdef __CUDA_ARCH__
    if constexpr (Lanes > 32) __syncthreads();
    else if constexpr (Lanes > 1) __syncwarp(mask);
#endif
  }

  template <class T>
  SV_HD T sum(T value) const {
#ifdef __CUDA_ARCH__
    SV_UNROLL
    for (int step = warp_lanes / 2; step > 0; step /= 2)
      value += __shfl_xor_sync(mask, value, step);
    if constexpr (Lanes > 32) {
      __shared__ T partial[Lanes / 32];
      if (lane % 32 == 0) partial[lane / 32] = value;
      __syncthreads();
      value = 0;
      SV_UNROLL
      for (int warp = 0; warp < Lanes / 32; ++warp) value += partial[warp];
      __syncthreads();
    }
#endif
    return value;
  }
};

constexpr int kBlockThreads = 128;
constexpr size_t kDefaultSharedBytes = 48 * 1024;

// Asking for two blocks an SM leaves ptxas 128 registers or more. Unasked, it spills to fit more.
template <int Lanes, class Body>
__global__ void __launch_bounds__(Lanes > 32 ? Lanes : kBlockThreads, 2)
    team_kernel(const __grid_constant__ Body body, int64_t items, unsigned pitch) {
  extern __shared__ __align__(16) char shared[];
  const unsigned slot = Lanes > 32 ? 0 : threadIdx.x / Lanes;
  const int64_t item = int64_t(blockIdx.x) * (Lanes > 32 ? 1 : blockDim.x / Lanes) + slot;
  if (item >= items) return;
  constexpr unsigned width = CudaTeam<Lanes>::warp_lanes;
  const unsigned mask = (0xffffffffu >> (32 - width)) << (threadIdx.x % 32 / width * width);
  body(CudaTeam<Lanes>{int(threadIdx.x % Lanes), mask}, item, shared + slot * pitch);
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch is not blamed for it
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// A kernel's allowance only grows, since another thread or a captured graph may count on it.
template <int Lanes, class Body>
void allow_shared_bytes(size_t bytes) {
  static std::mutex mutex;
  static std::map<int, size_t> allowed;  // by device
  const std::lock_guard<std::mutex> lock(mutex);
  size_t& known = allowed[context().device];
  if (bytes <= known) return;
  check_cuda(cudaFuncSetAttribute(team_kernel<Lanes, Body>,
                                  cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)));
  known = bytes;
}

// Scratch is shared memory. Every GPU has 48 KB for a team; more is asked of the device.
template <int Lanes, class Body>
void launch_cuda(const Body& body, int64_t items, size_t scratch_bytes) {
  if (items <= 0) return;
  const size_t pitch = round_up(scratch_bytes, 16);
  int teams = Lanes > 32 ? 1 : kBlockThreads / Lanes;
  while (teams > 1 && teams * pitch > kDefaultSharedBytes) teams /= 2;
  const int64_t blocks = ceil_div(items, teams);
  if (blocks > INT32_MAX) throw std::length_error("too many work items for one CUDA launch");
  check_cuda(cudaSetDevice(context().device));
  if (teams * pitch > kDefaultSharedBytes - 256)  // sum() has a little static memory
    allow_shared_bytes<Lanes, Body>(teams * pitch);
  const auto stream = static_cast<cudaStream_t>(context().stream);
  team_kernel<Lanes, Body>
      <<<unsigned(blocks), teams * Lanes, teams * pitch, stream>>>(body, items, unsigned(pitch));
  check_cuda(cudaGetLastError());
}

}  // namespace sv::SV_TARGET
