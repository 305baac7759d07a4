// Puts a matmul's input rows into the order, and the number format, that its tiles read.
#pragma once

#include "functions.h"
#include "panels.h"

namespace specdecode::ISA {

// Beside int8 weights, inputs become int16 with a scale for each block. That doubles the rate of
// arithmetic, at a 256th of the weights' own rounding error. A block's sum fits 32 bits.
constexpr int kBlockInputs = 256;

// In 32-bit words.
template <class T> INLINE int64_t staged_width(int64_t inputs) {
  return step_count<T>(inputs) + (sizeof(T) == 1 ? ceil_div(inputs, kBlockInputs) : 0);
}

// Writes every `stride`-th word of `out`: for each block its scale, and then its pairs.
INLINE void quantize(const float* x, int64_t width, Norm norm, float* out, int64_t stride) {
  const float gain = norm.weight ? inverse_rms(x, width, norm.epsilon) : 1;
  for (int64_t start = 0; start < width; start += kBlockInputs) {
    const int64_t count = lesser<int64_t>(kBlockInputs, width - start);
    Vec values[kBlockInputs / kLanes], peaks{}, faults{};
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec v = load(x + start + i, count - i);
      if (norm.weight) v = v * gain * load(norm.weight + start + i, count - i);
      values[i / kLanes] = v;
      peaks = greater(peaks, greater(v, -v));
      faults += v * 0;  // A NaN or an infinity must reach the result, which it does by the scale.
    }
    const float scale = greater(max_lane(peaks) / 32767, 0x1p-126f) + sum_lanes(faults);
    *out = scale, out += stride;
    uint32_t pairs[kBlockInputs / 2];
    for (int64_t i = 0; i < count; i += kLanes) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      const Words rounded = Words(values[i / kLanes] * (1 / scale) + 0x1.8p23f);
      const Shorts narrow = __builtin_convertvector(rounded, Shorts);
      std::memcpy(pairs + i / 2, &narrow, sizeof narrow);
    }
    for (int64_t i = 0; i < ceil_div(count, 2); ++i, out += stride) std::memcpy(out, pairs + i, 4);
  }
}

// A tile's sums stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int kTileSums = kLanes == 16 ? 24 : 12;
constexpr int kTallestTile = kTileSums / 2;

// Rows are shared evenly among tiles, and interleaved so that a tile reads one stream.
struct Tiling {
  int64_t rows, tiles = rows <= kTallestTile ? 1 : ceil_div(rows, 6);

  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }

  template <class T, class RowAt>
  void stage(int64_t tile, int64_t width, Norm norm, const RowAt& row_at, float* staged) const {
    const int64_t first = first_row(tile), height = first_row(tile + 1) - first;
    float* to = staged + first * staged_width<T>(width);
    for (int64_t row = 0; row < height; ++row) {
      if constexpr (sizeof(T) == 1) quantize(row_at(first + row), width, norm, to + row, height);
      else if (height == 1) normalize(row_at(first), width, norm, to);
      else normalize(row_at(first + row), width, norm, to + row, height);
    }
  }
};

}  // namespace specdecode::ISA
