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

template <typename Type>
BN_DEVICE void SharePixels(const Parameters& p, const Corner& corner) {
  constexpr int kAtOnce = 8;
  const Axis &rows = p.problem.rows, &columns = p.problem.columns;
  const auto* const image = static_cast<const typename Type::Bits*>(p.buffers.x) +
                            int64_t{corner.image} * rows.length * columns.length * p.problem.inputs;
  const int top = corner.row * rows.stride - rows.padding;
  const int left = corner.column * columns.stride - columns.padding;
#pragma unroll 1
  for (int first = ThreadIndex(); first < p.tiling.input_pixels;
       first += kAtOnce * BlockThreads()) {
    uint32_t bits[kAtOnce][kMostInputs] = {};
    Unrolled<kAtOnce>([&](int i) {
      const int index = first + i * BlockThreads();
      const uint32_t row = top + p.tiling.input_columns.Quotient(index);
      const uint32_t column = left + p.tiling.input_columns.Remainder(index);
      const bool is_inside = index < p.tiling.input_pixels &&
                             row < static_cast<uint32_t>(rows.length) &&
                             column < static_cast<uint32_t>(columns.length);
      const uint32_t start = (row * columns.length + column) * p.problem.inputs;
      Unrolled<kMostInputs>([&](int input) {
        if (is_inside && input < p.problem.inputs) bits[i][input] = (image + start)[input];
      });
    });
    Unrolled<kAtOnce>([&](int i) {
      Pixel<Type> pixel;
      Unrolled<Pixel<Type>::kWords>([&](int word) {
        if constexpr (kBytesOf<Type> == 2) {
          pixel.words[word] = LowerHalves(bits[i][2 * word], bits[i][2 * word + 1]);
        } else {
          pixel.words[word] = Type::Factor(bits[i][word]);
        }
      });
      const int index = first + i * BlockThreads();
      if (index < p.tiling.input_pixels) (&SharedAt<Pixel<Type>>(p.tiling.pixels))[index] = pixel;
    });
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
    const int pixel = row * p.problem.rows.stride * p.tiling.input_columns.value() +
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
  const int bytes = (row * p.tiling.input_columns.value() + column) * sizeof(Pixel<Type>);
  return tap < p.problem.taps() ? bytes : -1;
}

}  // namespace bn::cuda::stem
