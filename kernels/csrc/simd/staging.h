// Puts a matmul's input rows into the order, and the number format, that its tiles read.
#pragma once

#include "functions.h"
#include "panels.h"

namespace specdecode::ISA {

// Beside int8 weights, inputs become int16 with a scale for each block. That doubles the rate of
// arithmetic, at a 256th of the weights' own rounding error. A block's sum fits 32 bits.
constexpr int kBlockInputs = 256;

// Beside 4-bit weights a block is one of the weights' groups, and starts with two words: its scale,
// and the sum of its integers, which takes the zero points out of the products' sum.
constexpr int kGroupHeader = 2;

// In w8a8, inputs become int8 with a scale for each block, which starts with two words too. The
// second is what takes the weights' bias out of the products' sum.
constexpr int kByteBlockInputs = 128;  // BLOCK in specdecode_kernels/specs.py

// In 32-bit words.
template <class T> INLINE int64_t staged_width(const Matrix& w) {
  const int64_t steps = step_count<T>(w.inputs);
  if constexpr (kIsFourBit<T>) return 4 * steps + kGroupHeader * ceil_div(w.inputs, w.groups.size);
  if constexpr (kIsW8a8<T>) return steps + kGroupHeader * ceil_div(w.inputs, kByteBlockInputs);
  return steps + (kIsInt8<T> ? ceil_div(w.inputs, kBlockInputs) : 0);
}

struct RoundedBlock {
  float scale;
  int16_t values[kBlockInputs];  // zero from the block's end to a multiple of 8
};

// Norms `count` inputs from `start` on, and rounds them to integers of at most `limit`. With
// `kBoundPairs` that also bounds the sum of each even input and the next, but for its rounding.
template <bool kBoundPairs = false>
INLINE void round_block(const float* x, int64_t start, int64_t count, Norm norm, float gain,
                        float limit, RoundedBlock& block) {
  const int64_t padded = ceil_div(count, 8) * 8;
  Vec values[kBlockInputs / kLanes], peaks{}, faults{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    Vec v = load(x + start + i, count - i);
    if (norm.weight) v = v * gain * load(norm.weight + start + i, count - i);
    values[i / kLanes] = v;
    peaks = greater(peaks, greater(v, -v));
    if constexpr (kBoundPairs) peaks = greater(peaks, add_pairs(v, -v));
    faults += v * 0;  // A NaN or an infinity must reach the result, which it does by the scale.
  }
  block.scale = greater(max_lane(peaks) / limit, 0x1p-126f) + sum_lanes(faults);
  for (int64_t i = 0; i < padded; i += kLanes) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const Words rounded = Words(values[i / kLanes] * (1 / block.scale) + 0x1.8p23f);
    const Shorts narrow = __builtin_convertvector(rounded, Shorts);
    std::memcpy(block.values + i, &narrow, sizeof narrow);
  }
}

// Writes every `stride`-th word of `out`: for each block its scale, and then its pairs.
INLINE void stage_for_int8(const float* x, int64_t width, Norm norm, float* out, int64_t stride) {
  const float gain = norm.weight ? inverse_rms(x, width, norm.epsilon) : 1;
  RoundedBlock block;
  for (int64_t start = 0; start < width; start += kBlockInputs) {
    const int64_t count = lesser<int64_t>(kBlockInputs, width - start);
    round_block(x, start, count, norm, gain, 32767, block);
    *out = block.scale, out += stride;
    for (int64_t i = 0; i < count; i += 2, out += stride) std::memcpy(out, block.values + i, 4);
  }
}

// Likewise, in quads of int8. Two products then add up to at most 255 * 128, which fits 16 bits.
INLINE void stage_for_w8a8(const float* x, int64_t width, Norm norm, float* out, int64_t stride) {
  const float gain = norm.weight ? inverse_rms(x, width, norm.epsilon) : 1;
  RoundedBlock block;
  for (int64_t start = 0; start < width; start += kByteBlockInputs) {
    const int64_t count = lesser<int64_t>(kByteBlockInputs, width - start);
    round_block<true>(x, start, count, norm, gain, 127, block);
    int8_t bytes[kByteBlockInputs];
    int32_t offset = 0;
    for (int64_t i = 0; i < ceil_div(count, 4) * 4; ++i) {
      bytes[i] = block.values[i], offset -= kW8a8Bias * block.values[i];
    }
    out[0] = block.scale, std::memcpy(out + stride, &offset, 4);
    out += kGroupHeader * stride;
    for (int64_t i = 0; i < count; i += 4, out += stride) std::memcpy(out, bytes + i, 4);
  }
}

// Likewise, with a header for each group, and with the pairs that `load_codes` gives.
template <class T>
void stage_for_four_bits(const float* x, const Matrix& w, Norm norm, float* out, int64_t stride) {
  const float gain = norm.weight ? inverse_rms(x, w.inputs, norm.epsilon) : 1;
  // e2m1 weights come as integers up to 3072, so inputs give up a bit for 32 products to fit 32 bits.
  const float limit = kIsE2m1<T> ? 16383 : 32767;
  RoundedBlock block;
  for (int64_t start = 0; start < w.inputs; start += w.groups.size) {
    const int64_t count = lesser(w.groups.size, w.inputs - start);
    round_block(x, start, count, norm, gain, limit, block);
    int32_t sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += block.values[i];
    out[0] = block.scale / (kIsE2m1<T> ? kE2m1Factor : 1), out[stride] = sum;
    out += kGroupHeader * stride;
    for (const int16_t* word = block.values; word < block.values + count; word += 8) {
      for (int pair = 0; pair < 4; ++pair, out += stride) {
        const int16_t both[] = {word[pair], word[pair + 4]};
        std::memcpy(out, both, 4);
      }
    }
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
  void stage(int64_t tile, const Matrix& w, Norm norm, const RowAt& row_at, float* staged) const {
    const int64_t first = first_row(tile), height = first_row(tile + 1) - first;
    float* to = staged + first * staged_width<T>(w);
    for (int64_t row = 0; row < height; ++row) {
      const float* x = row_at(first + row);
      if constexpr (kIsInt8<T>) stage_for_int8(x, w.inputs, norm, to + row, height);
      else if constexpr (kIsW8a8<T>) stage_for_w8a8(x, w.inputs, norm, to + row, height);
      else if constexpr (kIsFourBit<T>) stage_for_four_bits<T>(x, w, norm, to + row, height);
      else if (height == 1) normalize(x, w.inputs, norm, to);
      else normalize(x, w.inputs, norm, to + row, height);
    }
  }
};

}  // namespace specdecode::ISA
