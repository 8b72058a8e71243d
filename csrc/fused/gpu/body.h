// The kernels' bodies: a team takes a resident tile through all steps, or does a box of one step.
#pragma once

#include "fused/gpu/gram.h"
#include "fused/gpu/matmul.h"
#include "fused/gpu/rows.h"

namespace sv::SV_TARGET::fused_gpu {

SV_HD bool is_matmul(Op op) { return op == Op::kLinear || op == Op::kTranspose; }
SV_HD bool is_gram(Op op) { return op == Op::kJacobian || op == Op::kFinish; }
SV_HD bool is_product(Op op) { return is_matmul(op) || op == Op::kContract; }

SV_HD int lanes_of(const Step& step, const Layout& layout) {
  return step.out.arena == Arena::kJets ? layout.jet_lanes : layout.outputs;
}

// All of a step: its rows by its samples. A matrix product has columns in place of samples, a
// contraction has pairs in place of rows, and a Gram the entries of one triangle.
SV_HD Box extent(const Step& step, const Layout& layout, int samples) {
  int rows = step.out.size;
  if (step.op == Op::kContract) rows = layout.pairs;
  if (is_gram(step.op)) rows = layout.outputs * (layout.outputs + 1) / 2;
  return {{0, rows}, {0, is_matmul(step.op) ? samples * lanes_of(step, layout) : samples}};
}

template <class T, class Team>
SV_HD void run_product(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  if (step.op == Op::kContract) contract(team, tile, step, box);
  else matmul(team, tile, step, box);
}

template <class T, class Team>
SV_HD void run_rows(const Team& team, const Tile<T>& tile, const Step& step, Box box) {
  switch (step.op) {
    case Op::kSeed: return seed(team.lane, tile, step, box);
    case Op::kIdentity: return identity(team.lane, tile, step, box);
    case Op::kScale: return scale(team.lane, tile, step, box);
    case Op::kAdd: return add(team.lane, tile, step, box);
    case Op::kActivate: return activate(team, tile, step, box);
    case Op::kMultiply: return multiply(team.lane, tile, step, box);
    case Op::kWeigh: return weigh(team.lane, tile, step, box);
    case Op::kSum:
    case Op::kMax: return reduce(team, tile, step, box);
    case Op::kRoute: return route(team.lane, tile, step, box);
    case Op::kJacobian: return jacobian(team, tile, step, box);
    case Op::kFinish: return finish(team, tile, step, box);
    default: return;
  }
}

// The tensors' entries travel as a launch's parameters, so a captured graph keeps its own.
struct Entries {
  int count;
  Strided entries[kTensorsAtOnce];

  template <class Team>
  SV_HD void copy(const Team& team, Strided* to) const {
    if (team.lane < count) to[team.lane] = entries[team.lane];
  }
};
static_assert(kTensorsAtOnce <= kThreads);

template <class T>
struct ResidentBody {
  Call<T> call;
  const Index* list;
  int list_words, tile_offset;
  Entries table;

  // Shared memory is laid out as resident_bytes counts it.
  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void* scratch) const {
    char* const shared = static_cast<char*>(scratch);
    Index* const words = reinterpret_cast<Index*>(shared + kSpareBytes);
    const auto tensors = [&] { return reinterpret_cast<Strided*>(words + afresh(list_words)); };
    for (int i = team.lane; i < list_words; i += kThreads) words[i] = list[i];
    table.copy(team, tensors());
    team.sync();
    const StepList& steps = *reinterpret_cast<const StepList*>(words);
    for (int i = 0; i < int(steps.step_count); ++i) {
      const Tile<T> tile{call,      steps.coefficients(),
                         tensors(), reinterpret_cast<T*>(shared + tile_offset),
                         scratch,   afresh(unsigned(item)) * Index(call.layout.samples)};
      const Step& step = steps.steps()[i];
      const Box box = extent(step, call.layout, tile.samples());
      Team fresh = team;
      fresh.lane = afresh(team.lane);
      if (is_product(step.op)) run_product(fresh, tile, step, box);
      else run_rows(fresh, tile, step, box);
      team.sync();
    }
  }
};

struct EntriesBody {
  Strided* to;
  Entries table;

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t, void*) const { table.copy(team, to); }
};

// Products have a kernel of their own, so that their registers do not limit the other steps.
template <class T, bool Product>
struct StepBody {
  Call<T> call;
  const Coefficients* coefficients;
  const Strided* tensors;
  T* memory;
  Index first;
  Step step;
  Box whole;
  int height, width, boxes_down;

  template <class Team>
  SV_HD void operator()(const Team& team, int64_t item, void* scratch) const {
    const Tile<T> tile{call, coefficients, tensors, memory, scratch, first};
    const int row = unsigned(item) % boxes_down * height;
    const int across = unsigned(item) / boxes_down * width;
    const Box box{{row, least(row + height, whole.rows.end)},
                  {across, least(across + width, whole.across.end)}};
    if constexpr (Product) run_product(team, tile, step, box);
    else run_rows(team, tile, step, box);
  }
};

}  // namespace sv::SV_TARGET::fused_gpu
