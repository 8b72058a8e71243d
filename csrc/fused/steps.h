// What Python hands to the fused kernel: a list of steps over blocks of scratch memory.
// spatialvar_cuda/kernels/_fused/packing.py packs these structs, field for field.
#pragma once

#include <cmath>

#include "common/team.h"

namespace sv {

using Index = int64_t;

namespace fused_steps {

constexpr Index kAbsent = -1;
constexpr Index kTableGrain = 16;  // Each plane of a table is padded to a multiple of so many rows.

// A block has one row per feature, and a row holds every lane of every sample of a tile.
enum class Arena : Index {
  kZeros,       // An absent operand.
  kJets,        // Lanes: the value, then m tangents, then the pairs a <= b, as far as needed.
  kCotangents,  // One lane per output.
  kTables,      // One lane, and three planes of rows: f', f'' and f.
};

// A block of size 1 reads as that row repeated.
struct Block {
  Arena arena;
  Index offset, size;
};

// Steps marked + add their result to `addend`.
enum class Op : Index {
  kSeed,       //   x, with its tangents; or else tensors[first], a row per sample, with none
  kIdentity,   //   the cotangent of the output
  kLinear,     // + tensors[first] @ a + tensors[second], on `third` lanes; the others are zero
  kTranspose,  // + tensors[first].T @ a
  kScale,      // + a times coefficients[first], whose shift goes to the value of a jet
  kAdd,        // + scalars[0] * a
  kActivate,   // + Function(first) of a, after coefficients[second]; also fills the table b
  kMultiply,   // + the jet of a * b
  kWeigh,      // + every lane of a times the first lane of b
  kSum,        // + scalars[0] * the sum of the rows of a
  kMax,        //   the largest value in a, with no derivatives
  kRoute,      // + rows of a, moved by routes[first : first + second], sorted by `to`
  kContract,   //   adds to the Hessian, as `first` steps have done before it:
               //   cotangent a, jet b, and the table or other factor c
  kJacobian,   //   writes the Gram of a jet's tangents, or of the input's cotangent
  kFinish,     //   writes the Hessian's Gram and trace, and the values of the output a
};

enum class Function : Index {
  kRelu, kLeakyRelu, kHardtanh, kElu, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh, kSoftplus,
  kMish, kExp, kLog, kSin, kCos, kSqrt, kRsqrt, kReciprocal, kSquare,
};

struct Step {
  Op op;
  Block out, a, b, c, addend;
  Index first, second, third;
  double scalars[3];
};

// `size` scales, then `size` shifts, made on each call from tensors that may each be absent:
//   scale = scalars[0] * weight / sqrt(variance + eps)
//   shift = scalars[1] * bias + scalars[2] - mean * scale
struct Coefficients {
  Index offset, size;
  Index weight, bias, mean, variance;
  double scalars[3], eps;
};

struct Route {
  Index from, to;
};

// Where the Hessian is when the last step runs.
enum class Hessian : Index { kZero, kInJets, kContracted };

struct StepList {
  Index inputs, outputs, jet_lanes;
  Hessian hessian;
  Index jet_rows, cotangent_rows, table_rows;
  Index step_count, coefficient_count, coefficient_elements;
  // The steps, coefficients and routes follow, in that order.
  SV_HD const Step* steps() const { return reinterpret_cast<const Step*>(this + 1); }
  SV_HD const Coefficients* coefficients() const {
    return reinterpret_cast<const Coefficients*>(steps() + step_count);
  }
  SV_HD const Route* routes() const {
    return reinterpret_cast<const Route*>(coefficients() + coefficient_count);
  }
};

// Strides are in elements. A vector has only a row stride.
struct Strided {
  const void* data;
  Index row_stride, column_stride;
};

// No kernel writes the tensors that it is given, so a GPU may read them through its read-only path.
template <class T>
SV_HD T read_only(const T* address) {
#ifdef __CUDA_ARCH__
  return __ldg(address);
#else
  return *address;
#endif
}

template <class T>
SV_HD T element(const Strided& tensor, Index row, Index column = 0) {
  const Index place = row * tensor.row_stride + column * tensor.column_stride;
  return read_only(static_cast<const T*>(tensor.data) + place);
}

template <class T>
struct Affine {
  T scale, shift;
};

// The coefficients of feature u, from tensors of type T, in the arithmetic of Wide.
template <class T, class Wide>
SV_HD Affine<T> affine(const Coefficients& spec, const Strided* tensors, Index u) {
  const auto read = [&](Index tensor, T absent) -> Wide {
    return tensor == kAbsent ? absent : element<T>(tensors[tensor], u);
  };
  const Wide weight = read(spec.weight, 1), bias = read(spec.bias, 0);
  const Wide mean = read(spec.mean, 0), variance = read(spec.variance, 1);
  Wide scale = Wide(spec.scalars[0]) * weight;
  Wide shift = Wide(spec.scalars[1]) * bias + Wide(spec.scalars[2]);
  if (spec.variance != kAbsent) scale /= std::sqrt(variance + Wide(spec.eps));
  if (spec.mean != kAbsent) shift -= scale * mean;
  return {T(scale), T(shift)};
}

}  // namespace fused_steps
}  // namespace sv
