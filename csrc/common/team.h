// A kernel body is written once, as a functor over a team of lanes that share one work item:
//
//   template <class Team>
//   SV_HD void operator()(const Team& team, int64_t item, void* scratch) const;
//
//   team.lane, team.lanes   this lane's index, and how many there are
//   team.sync()             a barrier, which also orders the team's memory accesses
//   team.sum(value)         the sum over the lanes, given to each; orders no memory
//   scratch                 the team's own uninitialised memory, aligned to 16 bytes at least
//
// Every lane must reach every sync() and sum(). Three launchers run a body: launch_cpu
// (team_cpu.h) with one lane per item under OpenMP, launch_cuda (team_cuda.cuh) with part of a
// warp or a whole block, and launch_threads (team_threads.h) with real threads, for tests.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/registry.h"

#ifdef __CUDACC__
#define SV_HD __host__ __device__ __forceinline__
#define SV_UNROLL _Pragma("unroll")
#define SV_UNROLL_BY(times) _Pragma(SV_STRING(unroll times))
#else
#define SV_HD inline __attribute__((always_inline))
#define SV_UNROLL _Pragma("GCC unroll 16")
#define SV_UNROLL_BY(times)
#endif

namespace sv {

SV_HD constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SV_HD constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
SV_HD constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
SV_HD constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace sv
