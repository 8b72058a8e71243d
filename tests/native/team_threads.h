// The launcher of the *_race.cpp test drivers: each lane is a real thread, so ThreadSanitizer
// finds a missing sync() with no GPU. Also what those drivers share.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "common/team.h"

namespace sv::SV_TARGET {

struct TeamState {
  explicit TeamState(int lanes) : values(lanes) {
    for (auto& barrier : barriers) pthread_barrier_init(&barrier, nullptr, lanes);
  }
  ~TeamState() {
    for (auto& barrier : barriers) pthread_barrier_destroy(&barrier);
  }
  // Used in turn. With one, a lane that wakes late would seem to the sanitizer to come after all
  // that a quick lane did up to the next sync, and a race between the two would go unseen.
  pthread_barrier_t barriers[2];
  std::atomic<int64_t> arrivals{0};
  std::vector<std::atomic<double>> values;
};

struct ThreadTeam {
  int lane, lanes;
  TeamState* state;
  mutable unsigned syncs = 0;

  // SV_DROP_SYNC=gram.h:90 takes out the barrier of that line, and SV_DROP_SYNC=all every one,
  // which the tests use to see the sanitizer object.
  void sync(const char* path = __builtin_FILE(), int line = __builtin_LINE()) const {
    static const char* const dropped = std::getenv("SV_DROP_SYNC");
    if (dropped) {
      const char* slash = std::strrchr(path, '/');
      char site[128];
      std::snprintf(site, sizeof site, "%s:%d", slash ? slash + 1 : path, line);
      if (!std::strcmp(dropped, "all") || !std::strcmp(dropped, site)) return;
    }
    pthread_barrier_wait(&state->barriers[syncs++ % 2]);
  }

  template <class T>
  T sum(T value) const {
    state->values[lane].store(double(value), std::memory_order_relaxed);
    meet();
    T total = 0;
    for (const auto& each : state->values) total += T(each.load(std::memory_order_relaxed));
    meet();
    return total;
  }

 private:
  // A barrier that the sanitizer does not count as one, as a warp shuffle orders no memory.
  void meet() const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const int64_t ticket = state->arrivals.fetch_add(1, std::memory_order_relaxed);
    const int64_t goal = round_up(ticket + 1, lanes);
    while (state->arrivals.load(std::memory_order_relaxed) < goal) std::this_thread::yield();
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
};

// Items run in turn with nothing to order them, each on fresh scratch that reads as NaN.
template <class Body>
void launch_threads(const Body& body, int64_t items, size_t scratch_bytes, int lanes) {
  TeamState state(lanes);
  std::vector<std::vector<unsigned char>> scratch(items);
  for (auto& each : scratch) each.assign(scratch_bytes, 0xff);
  std::vector<std::thread> threads;
  for (int lane = 0; lane < lanes; ++lane)
    threads.emplace_back([&, lane] {
      const ThreadTeam team{lane, lanes, &state};
      for (int64_t item = 0; item < items; ++item)
        body(team, item, static_cast<void*>(scratch[item].data()));
    });
  for (auto& thread : threads) thread.join();
}

template <class T>
std::vector<T> random_values(int64_t count) {
  static std::mt19937 generator(0);
  std::vector<T> values(count);
  for (T& value : values) value = std::uniform_real_distribution<T>(-1, 1)(generator);
  return values;
}

// Ends the driver with a failure unless the two agree. NaN never agrees.
inline void expect_close(const char* what, double got, double want, double tolerance) {
  if (std::abs(got - want) <= tolerance) return;
  std::fprintf(stderr, "%s: got %.17g, want %.17g\n", what, got, want);
  std::exit(1);
}

}  // namespace sv::SV_TARGET
