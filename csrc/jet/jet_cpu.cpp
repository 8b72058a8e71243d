// The jet activation on the CPU, where the compiler vectorises the body's one-lane loops.
#include "jet/jet.h"

#include <stdexcept>

#include "common/team_cpu.h"

namespace sv::SV_TARGET {
namespace {

template <class T>
void activate(JetBody<T> body) {
  for (int64_t p = 0; p < 2 * body.count; ++p)
    if (!body.in_range(body.pairs[p]))
      throw std::out_of_range("pairs must hold indices of rows of first, from 0 to m - 1.");
  body.rows = 16;
  body.columns = 8192 / sizeof(T);  // long enough to prefetch; 100 tangents of it fit in L2
  launch_cpu(body, body.items(), 0, body.rows * smaller(body.columns, body.size) / 2);
}

SV_EXPORT("jet_activation_f32", jet_entry<float, activate<float>>);
SV_EXPORT("jet_activation_f64", jet_entry<double, activate<double>>);

}  // namespace
}  // namespace sv::SV_TARGET
