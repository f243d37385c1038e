// A tile's pixels in shared memory, for both directions.
#pragma once

#include "cuda/common/matrices.cuh"
#include "cuda/stem/tiling.h"

namespace bn::cuda::stem {

struct Parameters {
  Problem problem;
  Buffers buffers;
  Tiling tiling;
};

template <typename Type>
struct alignas(kMostInputs* kBytesOf<Type>) Pixel {
  static constexpr int kWords = kBytesOf<Type>;
  uint32_t words[kWords];

  static BN_DEVICE Pixel Of(const float (&values)[kMostInputs]) {
    Pixel pixel;
    Unrolled<kWords>([&](int i) {
      pixel.words[i] = Type::Factor(Type::Narrow(&values[i * kMostInputs / kWords]));
    });
    return pixel;
  }
};

// A tile's first result.
struct Corner {
  BN_DEVICE Corner(const Tiling& tiling, int tile) {
    const int strip = tiling.tiles_across.Quotient(tile);
    image = tiling.tiles_down.Quotient(strip);
    row = tiling.tiles_down.Remainder(strip) * tiling.rows;
    column = tiling.tiles_across.Remainder(tile) * tiling.row_octets.value() * kOctet;
  }

  int image;
  int row;
  int column;
};

// Each warp takes whole rows.
template <typename Type>
BN_DEVICE void SharePixels(const Parameters& p, const Corner& corner) {
  constexpr int kAtOnce = 8;
  const Axis &rows = p.problem.rows, &columns = p.problem.columns;
  const int inputs = p.problem.inputs, width = p.tiling.input_columns;
  const int top = corner.row * rows.stride - rows.padding;
  const int left = corner.column * columns.stride - columns.padding;
  const int height = rows.Span(p.tiling.rows), warps = BlockThreads() / kWarpThreads;
#pragma unroll 1
  for (int row = WarpIndex(); row < height; row += warps) {
    const uint32_t length =
        static_cast<uint32_t>(top + row) < static_cast<uint32_t>(rows.length) ? columns.length : 0;
    const int64_t start = (int64_t{corner.image} * rows.length + top + row) * columns.length + left;
#pragma unroll 1
    for (int column = LaneIndex(); column < width; column += kAtOnce * kWarpThreads) {
      const auto* const source =
          static_cast<const typename Type::Bits*>(p.buffers.x) + (start + column) * inputs;
      uint32_t bits[kAtOnce][kMostInputs] = {};
      Unrolled<kAtOnce>([&](int i) {
        const int offset = i * kWarpThreads;
        const int count = static_cast<uint32_t>(left + column + offset) < length ? inputs : 0;
        Unrolled<kMostInputs>([&](int input) {
          if (input < count) bits[i][input] = (source + offset * inputs)[input];
        });
      });
      Pixel<Type>* const target = &SharedAt<Pixel<Type>>(p.tiling.pixels) + row * width + column;
      Unrolled<kAtOnce>([&](int i) {
        Pixel<Type> pixel;
        Unrolled<Pixel<Type>::kWords>([&](int word) {
          if constexpr (kBytesOf<Type> == 2) {
            pixel.words[word] = LowerHalves(bits[i][2 * word], bits[i][2 * word + 1]);
          } else {
            pixel.words[word] = Type::Factor(bits[i][word]);
          }
        });
        if (column + i * kWarpThreads < width) target[i * kWarpThreads] = pixel;
      });
    }
  }
}

// One of a tile's octets.
struct Octet {
  BN_DEVICE Octet(const Tiling& tiling, int index)
      : exists(index < tiling.octets),
        row(exists ? tiling.row_octets.Quotient(index) : 0),
        column(exists ? tiling.row_octets.Remainder(index) * kOctet : 0) {}

  // The byte at which the window of one of its members starts.
  template <typename Type>
  BN_DEVICE int Window(const Parameters& p, int member) const {
    const int pixel = row * p.problem.rows.stride * p.tiling.input_columns +
                      (column + member) * p.problem.columns.stride;
    return p.tiling.pixels + pixel * sizeof(Pixel<Type>);
  }

  // How many of its members are in the result, or more.
  BN_DEVICE int Members(const Problem& problem, const Corner& corner) const {
    const bool is_inside = exists && corner.row + row < problem.rows.outputs;
    return is_inside ? problem.columns.outputs - corner.column - column : 0;
  }

  BN_DEVICE int FirstOfResult(const Problem& problem, const Corner& corner) const {
    const int own_row = corner.image * problem.rows.outputs + corner.row + row;
    return own_row * problem.columns.outputs + corner.column + column;
  }

  bool exists;
  int row;
  int column;
};

// From the start of a window, or -1 past the last.
template <typename Type>
BN_DEVICE int BytesToTap(const Parameters& p, int tap) {
  const int row = tap / p.problem.columns.size, column = tap % p.problem.columns.size;
  const int bytes = (row * p.tiling.input_columns + column) * sizeof(Pixel<Type>);
  return tap < p.problem.taps() ? bytes : -1;
}

}  // namespace bn::cuda::stem
