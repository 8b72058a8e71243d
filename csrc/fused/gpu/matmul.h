// The steps that are matrix products: a linear layer, its transpose, and the sweep's contraction.
#pragma once

#include "fused/gpu/jets.h"
#include "fused/gpu/product.h"

namespace sv::SV_TARGET::fused_gpu {

// A weight matrix where it lies, with any strides. It spans fewer than 2^31 elements.
template <class T>
struct Weights {
  const T* data;
  unsigned row_stride, depth_stride, last;
  bool along;

  SV_HD unsigned place(int row) const { return row * row_stride; }
  SV_HD T operator()(unsigned place, int k, int i) const {
    const unsigned offset = place + k * depth_stride + i * (along ? row_stride : depth_stride);
    return read_only(data + (offset < last ? offset : last));
  }
};

// The columns of a block. If Weighted, each of its rows is multiplied by that of `weights`.
template <class T, bool Weighted>
struct Columns {
  static constexpr bool along = false;
  Rows<T> block, weights;
  int depth;

  SV_HD unsigned place(int column) const { return column; }
  SV_HD T operator()(unsigned column, int k, int i) const {
    const int u = least(k + i, depth - 1);
    return Weighted ? block(u, column) * weights(u) : block(u, column);
  }
};

// The pairs of one sample's tangents: x_a x_b or, if Crossed, x_a y_b + y_a x_b.
template <class T, bool Crossed>
struct Pairs {
  static constexpr bool along = false;
  Rows<T> x, y;
  int inputs, depth;

  SV_HD unsigned place(int position) const {
    const Pair pair = pair_at(position, inputs);
    return unsigned(pair.a) << 16 | pair.b;
  }
  SV_HD T operator()(unsigned place, int k, int i) const {
    const Pair pair{int(place >> 16), int(place & 0xffff)};
    const int u = least(k + i, depth - 1);
    return Crossed ? crossed(x, y, u, pair) : x(u, pair.a) * x(u, pair.b);
  }
};

template <class T, class Team>
SV_HD void matmul(const Team& team, const Tile<T>& tile, const Step& step, Box whole) {
  in_stages(whole, [&](Box box) {
    const bool forward = step.op == Op::kLinear;
    const Strided weight = tile.tensors[step.first];
    const int depth = step.a.size;
    const unsigned row_stride = forward ? weight.row_stride : weight.column_stride;
    const unsigned depth_stride = forward ? weight.column_stride : weight.row_stride;
    const unsigned last = (int(step.out.size) - 1) * row_stride + (depth - 1) * depth_stride;
    const Weights<T> left{static_cast<const T*>(weight.data), row_stride, depth_stride, last,
                          depth_stride < row_stride};
    const Rows<T> out = tile[step.out];
    Start<T> start{tile[step.addend], {}, 0};
    if (forward && step.second != kAbsent) {  // The bias goes to the value of each sample's jet.
      start.bias = tile.tensors[step.second];
      const int before = unsigned(box.across.begin + out.lanes - 1) % out.lanes;
      for (int c = out.lanes - 1 - before; c < box.across.size(); c += out.lanes) {
        start.biased |= 1u << c;
      }
    }
    const Columns<T, false> right{tile[step.a], {}, depth};
    multiply_box(team, tile.spare, box, depth, left, right, start, out);
  });
}

// H[pair][i] += the sum over units u of the pair of u's tangents times c_iu, and f''_u if there is
// one. The pairs exist only in the stage.
template <class T, class Team>
SV_HD void contract(const Team& team, const Tile<T>& tile, const Step& step, Box whole) {
  const Layout& layout = tile.call.layout;
  for (int sample = whole.across.begin; sample < whole.across.end; ++sample) {
    in_stages({whole.rows, {0, layout.outputs}}, [&](Box box) {
      const Rows<T> out = tile.hessian().from(sample), cotangent = tile[step.a].from(sample);
      const Rows<T> x = tile[step.b].from(sample, 1);
      Start<T> start{out, {}, 0};
      if (step.first == 0) start.addend.lanes = 0;
      const int depth = step.b.size;
      const auto run = [&](auto left, auto right) {
        multiply_box(team, tile.spare, box, depth, left, right, start, out);
      };
      if (step.c.arena == Arena::kTables) {
        run(Pairs<T, false>{x, {}, layout.inputs, depth},
            Columns<T, true>{cotangent, tile.plane(step.c, 1).from(sample), depth});
      } else {
        run(Pairs<T, true>{x, tile[step.c].from(sample, 1), layout.inputs, depth},
            Columns<T, false>{cotangent, {}, depth});
      }
    });
  }
}

}  // namespace sv::SV_TARGET::fused_gpu
