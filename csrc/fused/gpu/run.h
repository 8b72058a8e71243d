// The launches of one call. `Launcher::launch(body, teams, scratch_bytes)` starts a kernel.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "fused/gpu/body.h"

namespace sv::SV_TARGET::fused_gpu {

struct Size {
  int height, width;
};

// Boxes that are small enough to give every multiprocessor work, and no smaller.
inline Size box_size(const Step& step, const Layout& layout, Box whole, int multiprocessors) {
  const int rows = whole.rows.end, across = whole.across.end;
  if (is_product(step.op)) {
    const int width = is_matmul(step.op) ? kStageColumns : 1;
    int height = kStageRows;
    while (height > 32 && ceil_div(rows, height / 2) * ceil_div(across, width) <= multiprocessors) {
      height /= 2;
    }
    return {int(round_up(ceil_div(rows, ceil_div(rows, height)), 16)), width};
  }
  if (is_gram(step.op)) {
    const int entries = std::clamp<Index>(Index(rows) * across / (2 * multiprocessors), 1, kThreads);
    return {entries, std::max(1, entries / rows)};
  }
  const int lanes = lanes_of(step, layout);
  if (step.op == Op::kSum || step.op == Op::kMax) return {1, std::max(1, 32 / lanes)};
  const int width = std::clamp(kThreads / lanes, 1, across);
  const int at_once = kRowsAtOnce * std::max(1, kThreads / (width * lanes));
  const Index spread = ceil_div(rows * ceil_div(across, width), 8 * multiprocessors);
  return {int(round_up(smaller(spread, 16 * at_once), at_once)), width};
}

inline Entries entries_of(const Strided* tensors, Index count) {
  Entries table{int(smaller(count, kTensorsAtOnce)), {}};
  std::copy_n(tensors, table.count, table.entries);
  return table;
}

// `list` is in the host's memory, and `mirror` is its copy on the GPU. `tensors` starts with x and
// the scale, whose data may be null, and `count` more follow. With no workspace, tiles are resident.
template <class T, class Launcher>
void run(const StepList* list, const char* mirror, const Strided* tensors, Index count, Index batch,
         Index samples, Index multiprocessors, char* workspace, Index bytes, double* jacobian_gram,
         double* hessian_gram, double* trace, T* output) {
  const bool resident = !workspace;
  const Index needed = (resident ? resident_bytes : stepwise_bytes)(list, count, samples, sizeof(T));
  if (bytes < needed || (resident && samples > kMostSamples)) {
    throw std::invalid_argument("The schedule was made for another step list.");
  }
  const auto mirrored = [&](auto* part) {
    const auto offset = reinterpret_cast<const char*>(part) - reinterpret_cast<const char*>(list);
    return reinterpret_cast<decltype(part)>(mirror + offset);
  };
  const Step* steps = list->steps();
  const Call<T> call{Layout(*list, samples, resident), list->hessian, steps[list->step_count - 1].a,
                     mirrored(list->routes()), tensors[0], tensors[1], batch,
                     jacobian_gram, hessian_gram, trace, output};
  tensors += 2;
  if (resident) {
    const ResidentBody<T> body{call, reinterpret_cast<const Index*>(mirror),
                               int(list_bytes(*list) / sizeof(Index)),
                               int(needed - call.layout.size * sizeof(T)), entries_of(tensors, count)};
    return Launcher::launch(body, ceil_div(batch, samples), needed);
  }

  Strided* table = reinterpret_cast<Strided*>(workspace);
  T* memory = reinterpret_cast<T*>(workspace + table_bytes(count));
  for (Index done = 0; done < count; done += kTensorsAtOnce) {
    Launcher::launch(EntriesBody{table + done, entries_of(tensors + done, count - done)}, 1, 0);
  }
  for (Index first = 0; first < batch; first += samples) {
    for (const Step* step = steps; step < steps + list->step_count; ++step) {
      const Box whole = extent(*step, call.layout, smaller(samples, batch - first));
      const Size box = box_size(*step, call.layout, whole, multiprocessors);
      const int down = ceil_div(whole.rows.end, box.height);
      const auto start = [&](auto product, size_t spare) {
        const StepBody<T, product()> body{call,  mirrored(list->coefficients()), table, memory, first,
                                          *step, whole, box.height, box.width, down};
        Launcher::launch(body, down * ceil_div(whole.across.end, box.width), spare);
      };
      if (is_product(step->op)) start(std::true_type{}, kSpareBytes);
      else start(std::false_type{}, kRowSpareBytes);
    }
  }
}

}  // namespace sv::SV_TARGET::fused_gpu
