// norm -> matmul -> scale, bias, gated activation and residual, in one pass over the weights.
//
// Each lane sums one output over the inputs in order. So a result has the same bits whatever the
// number of rows, the tile that it falls in, or the thread that computes it.
#pragma once

#include "../threads.h"
#include "staging.h"

namespace specdecode::ISA {

// Threads take panels in groups, since reading several at once keeps more cache misses in flight.
// Each comes from its own part of the matrix, so that its stream runs on into the next group.
constexpr int kGroupPanels = 2;
// So many rows stay in the cache, and take long enough that reading the weights again is free.
constexpr int64_t kBlockRows = 96;
// So many sums leave registers for the weights of a whole group of panels.
constexpr int kSumsBesideWeights = kTileSums - (kLanes == 16 ? 0 : 4);

INLINE int64_t group_count(const Matrix& w) { return ceil_div(panel_count(w), kGroupPanels); }
template <class T> INLINE int64_t panel_gap(const Matrix& w) {
  return group_count(w) * panel_size<T>(w);
}

#if defined(__AVX512F__) && !defined(__AVX512VNNI__)
// That is Skylake, which gains 5% by prefetching all the way into the first cache.
constexpr int kPrefetchLocality = 3;
constexpr int64_t prefetch_lead(int64_t) { return 4096; }
#else
constexpr int kPrefetchLocality = 2;
// With a row or two the processor's own prefetcher keeps up, and a longer lead gets in its way.
constexpr int64_t prefetch_lead(int64_t rows) { return rows <= 2 ? 1024 : 4096; }
#endif

struct Tile {
  const Matrix& w;
  const float* x;  // staged
  const float* residual;
  float* out;
  int64_t panel;
  const char* ahead;  // weights to prefetch, `ahead_stride` bytes further on for each step
  int64_t ahead_stride;
};

INLINE void finish(const Tile& tile, int64_t panel, int row, Vec low, Vec high) {
  const Matrix& w = tile.w;
  const int64_t column = panel * kPanelWidth;
  if (w.scales) low *= load(w.scales + column), high *= load(w.scales + column + kLanes);
  if (w.bias) low += load(w.bias + column), high += load(w.bias + column + kLanes);
  const auto write = [&](int64_t output, Vec v) {
    const int64_t at = row * w.outputs + output, count = w.outputs - output;
    if (count <= 0) return;
    store(tile.out + at, tile.residual ? v + load(tile.residual + at, count) : v, count);
  };
  if (w.gated) return write(panel * kLanes, silu(low) * high);
  write(column, low);
  write(column + kLanes, high);
}

template <class T, int Panels>
INLINE void prefetch_step(const char* at, int64_t gap) {
  UNROLL for (int p = 0; p < Panels; ++p) {
    UNROLL for (size_t line = 0; line < kStepSize<T> * sizeof(T); line += 64) {
      __builtin_prefetch(at + p * gap * sizeof(T) + line, 0, kPrefetchLocality);
    }
  }
}

// One input of each row, by weights that widen to fp32.
template <class T, int Rows, int Panels>
INLINE void add_step(const float* x, const T* weights, int64_t gap, Vec (&sums)[Rows][Panels][2]) {
  Vec low[Panels], high[Panels];
  if constexpr (Panels > 1 && Rows * Panels * 2 > kSumsBesideWeights) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      asm("" : "+r"(x));  // No register is left for the inputs, so each panel loads them again.
      load_panel(weights + p * gap, low[p], high[p]);
      UNROLL for (int row = 0; row < Rows; ++row) {
        sums[row][p][0] = multiply_add(splat(x[row]), low[p], sums[row][p][0]);
        sums[row][p][1] = multiply_add(splat(x[row]), high[p], sums[row][p][1]);
      }
    }
    return;
  }
  UNROLL for (int p = 0; p < Panels; ++p) load_panel(weights + p * gap, low[p], high[p]);
  UNROLL for (int row = 0; row < Rows; ++row) {
    const Vec input = splat(x[row]);
    UNROLL for (int p = 0; p < Panels; ++p) {
      sums[row][p][0] = multiply_add(input, low[p], sums[row][p][0]);
      sums[row][p][1] = multiply_add(input, high[p], sums[row][p][1]);
    }
  }
}

// One pair of int16 inputs of each row, by pairs of int16 weights.
template <int Rows, int Panels>
INLINE void add_pair_step(const float* x, const Ints (&low)[Panels], const Ints (&high)[Panels],
                          Ints (&sums)[Rows][Panels][2]) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    const Ints input = read<int32_t>(x + row) + Ints{};
    UNROLL for (int p = 0; p < Panels; ++p) {
      sums[row][p][0] = multiply_add_pairs(input, low[p], sums[row][p][0]);
      sums[row][p][1] = multiply_add_pairs(input, high[p], sums[row][p][1]);
    }
  }
}

template <class T, int Rows, int Panels>
INLINE void add_products(const Tile& tile, const T* weights, Vec (&results)[Rows][Panels][2]) {
  const int64_t inputs = tile.w.inputs, gap = panel_gap<T>(tile.w);
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  Vec sums[Rows][Panels][2] = {};  // indexed only with constants, so that they stay in registers
  for (int64_t i = 0; i < inputs; ++i) {
    prefetch_step<T, Panels>(ahead, gap);
    add_step(x, weights, gap, sums);
    weights += kStepSize<T>, ahead += tile.ahead_stride, x += Rows;
  }
  UNROLL for (int i = 0; i < Rows * Panels; ++i) {
    results[i / Panels][i % Panels][0] = sums[i / Panels][i % Panels][0];
    results[i / Panels][i % Panels][1] = sums[i / Panels][i % Panels][1];
  }
}

// Ends a block of integer products, with each row's scale for it.
template <int Rows, int Panels>
INLINE void add_scaled(const Ints (&sums)[Rows][Panels][2], const float* scales,
                       Vec (&results)[Rows][Panels][2]) {
  UNROLL for (int i = 0; i < Rows * Panels; ++i) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Vec sum = __builtin_convertvector(sums[i / Panels][i % Panels][half], Vec);
      Vec& result = results[i / Panels][i % Panels][half];
      result = multiply_add(sum, splat(scales[i / Panels]), result);
    }
  }
}

template <int Rows, int Panels>
INLINE void add_products(const Tile& tile, const int8_t* weights, Vec (&results)[Rows][Panels][2]) {
  const int64_t gap = panel_gap<int8_t>(tile.w);
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  for (int64_t left = step_count<int8_t>(tile.w.inputs); left > 0; left -= kBlockInputs / 2) {
    const float* scales = x;
    x += Rows;
    Ints sums[Rows][Panels][2] = {};
    for (const float* end = x + lesser<int64_t>(left, kBlockInputs / 2) * Rows; x < end; x += Rows) {
      prefetch_step<int8_t, Panels>(ahead, gap);
      Ints low[Panels], high[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        low[p] = load_pairs(weights + p * gap), high[p] = load_pairs(weights + p * gap + kPanelWidth);
      }
      add_pair_step(x, low, high, sums);
      weights += kStepSize<int8_t>, ahead += tile.ahead_stride;
    }
    add_scaled(sums, scales, results);
  }
}

template <int Rows, int Panels>
INLINE void add_products(const Tile& tile, const W8a8* weights, Vec (&results)[Rows][Panels][2]) {
  constexpr int64_t kSteps = kByteBlockInputs / kStepInputs<W8a8>;
  const int64_t gap = panel_gap<W8a8>(tile.w);
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  for (int64_t left = step_count<W8a8>(tile.w.inputs); left > 0; left -= kSteps) {
    const float* scales = x;
    Ints sums[Rows][Panels][2];
    UNROLL for (int i = 0; i < Rows * Panels; ++i) {
      Ints* both = sums[i / Panels][i % Panels];
      both[0] = both[1] = read<int32_t>(x + Rows + i / Panels) + Ints{};
    }
    x += kGroupHeader * Rows;
    for (const float* end = x + lesser(left, kSteps) * Rows; x < end; x += Rows) {
      prefetch_step<W8a8, Panels>(ahead, gap);
      Ints low[Panels], high[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        low[p] = read<Ints>(weights + p * gap), high[p] = read<Ints>(weights + p * gap + 4 * kLanes);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints input = read<int32_t>(x + row) + Ints{};
        UNROLL for (int p = 0; p < Panels; ++p) {
          sums[row][p][0] = multiply_add_quads(low[p], input, sums[row][p][0]);
          sums[row][p][1] = multiply_add_quads(high[p], input, sums[row][p][1]);
        }
      }
      weights += kStepSize<W8a8>, ahead += tile.ahead_stride;
    }
    add_scaled(sums, scales, results);
  }
}

// Walks the scales and zero points of a tile's panels, one group of inputs at a time.
struct GroupCursor {
  const Groups& groups;
  int64_t at, gap;

  INLINE explicit GroupCursor(const Tile& tile) : groups(tile.w.groups) {
    const int64_t per_panel = ceil_div(tile.w.inputs, groups.size) * kPanelWidth;
    at = tile.panel * per_panel, gap = group_count(tile.w) * per_panel;
  }
  INLINE void scales(int panel, Vec (&both)[2]) const {
    load_scales(groups, at + panel * gap, both[0], both[1]);
  }
  INLINE Vec zeros(int panel, int half) const {
    if (!groups.zeros) return splat(8);
    return load(reinterpret_cast<const int8_t*>(groups.zeros) + at + panel * gap + half * kLanes);
  }
  INLINE void next() { at += kPanelWidth; }
};

// result += scale * sum(weight * input), for each group in turn.
template <int Rows, int Panels>
INLINE void add_products(const Tile& tile, const E4m3* weights, Vec (&results)[Rows][Panels][2]) {
  const int64_t gap = panel_gap<E4m3>(tile.w), size = tile.w.groups.size;
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  GroupCursor group(tile);
  for (int64_t left = tile.w.inputs; left > 0; left -= size, group.next()) {
    Vec sums[Rows][Panels][2] = {};
    for (const float* end = x + lesser(left, size) * Rows; x < end; x += Rows) {
      prefetch_step<E4m3, Panels>(ahead, gap);
      add_step(x, weights, gap, sums);
      weights += kStepSize<E4m3>, ahead += tile.ahead_stride;
    }
    UNROLL for (int p = 0; p < Panels; ++p) {
      Vec scales[2];
      group.scales(p, scales);
      UNROLL for (int i = 0; i < Rows * 2; ++i) {
        Vec& result = results[i / 2][p][i % 2];
        result = multiply_add(sums[i / 2][p][i % 2], scales[i % 2] * kE4m3Factor, result);
      }
    }
  }
}

// result += scale * input scale * (sum(code * input) - zero * sum(input)), for each group in turn.
// The sums are of integers, and so exact.
template <class T, int Rows, int Panels>
INLINE void add_four_bit_products(const Tile& tile, const T* weights,
                                  Vec (&results)[Rows][Panels][2]) {
  const int64_t gap = panel_gap<T>(tile.w), steps = tile.w.groups.size / kStepInputs<T>;
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  GroupCursor group(tile);
  for (int64_t left = step_count<T>(tile.w.inputs); left > 0; left -= steps, group.next()) {
    const float *input_scales = x, *input_sums = x + Rows;
    x += kGroupHeader * Rows;
    Ints sums[Rows][Panels][2] = {};
    for (const float* end = x + lesser(left, steps) * 4 * Rows; x < end; x += 4 * Rows) {
      prefetch_step<T, Panels>(ahead, gap);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        Ints low[Panels], high[Panels];
        UNROLL for (int p = 0; p < Panels; ++p) {
          low[p] = load_codes(weights + p * gap, pair);
          high[p] = load_codes(weights + p * gap + kLanes, pair);
        }
        add_pair_step(x + pair * Rows, low, high, sums);
      }
      weights += kStepSize<T>, ahead += tile.ahead_stride;
    }
    UNROLL for (int p = 0; p < Panels; ++p) {
      Vec scales[2];
      group.scales(p, scales);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Vec zeros = kIsE2m1<T> ? Vec{} : -group.zeros(p, half);
        UNROLL for (int row = 0; row < Rows; ++row) {
          Vec sum = __builtin_convertvector(sums[row][p][half], Vec);
          if constexpr (!kIsE2m1<T>) sum = multiply_add(zeros, splat(input_sums[row]), sum);
          Vec& result = results[row][p][half];
          result = multiply_add(sum * scales[half], splat(input_scales[row]), result);
        }
      }
    }
  }
}

template <class T, int Rows, int Panels>
void multiply_tile(const Tile& tile) {
  Vec results[Rows][Panels][2] = {};
  const T* weights = static_cast<const T*>(tile.w.data) + tile.panel * panel_size<T>(tile.w);
  if constexpr (kIsFourBit<T>) add_four_bit_products(tile, weights, results);
  else add_products(tile, weights, results);
  for (int i = 0; i < Rows * Panels; ++i) {
    const Vec* result = results[i / Panels][i % Panels];
    finish(tile, tile.panel + i % Panels * group_count(tile.w), i / Panels, result[0], result[1]);
  }
}

// Multiplies `rows` rows by `panels` panels, in the widest tiles that fit the registers.
template <class T, int Rows = kTallestTile>
void multiply_group(Tile tile, int rows, int panels) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_group<T, Rows - 1>(tile, rows, panels);
  }
  constexpr bool kIsFloat = sizeof(T) > 1 && !kIsFourBit<T>;
  if constexpr (Rows * kGroupPanels * 2 <= (kIsFloat ? kTileSums : kSumsBesideWeights)) {
    if (panels == kGroupPanels) return multiply_tile<T, Rows, kGroupPanels>(tile);
  }
  for (int p = 0; p < panels; ++p) {
    multiply_tile<T, Rows, 1>(tile);
    tile.panel += group_count(tile.w);
    tile.ahead += panel_gap<T>(tile.w) * sizeof(T);
  }
}

// All rows by one group of panels.
template <class T>
void multiply_rows(const Matrix& w, int64_t group, const Tiling& tiling, const float* staged,
                   const float* residual, float* out) {
  constexpr int64_t kStepBytes = kStepSize<T> * sizeof(T);
  const int64_t steps = step_count<T>(w.inputs);
  const int64_t panel_bytes = steps * kStepBytes;
  const int panels = ceil_div(panel_count(w) - group, group_count(w));
  const char* weights = static_cast<const char*>(w.data) + group * panel_bytes;
  for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
    // A lone tile prefetches just ahead of itself. Several each fetch a share of the next
    // group, so that memory stays busy while they work on this one from the cache.
    const int64_t stride = ceil_div(kStepBytes, tiling.tiles);
    const char* ahead = tiling.tiles == 1 ? weights + prefetch_lead(tiling.rows)
                                          : weights + panel_bytes +
                                                lesser(tile * stride, kStepBytes - stride) * steps;
    const int64_t first = tiling.first_row(tile), at = first * w.outputs;
    multiply_group<T>({w, staged + first * staged_width<T>(w),
                       residual ? residual + at : nullptr, out + at, group, ahead, stride},
                      tiling.first_row(tile + 1) - first, panels);
  }
}

inline void multiply_block(const Matrix& w, const float* x, int64_t rows, Norm norm,
                           const float* residual, float* out) {
  with_type(w.format, [&](auto type) {
    using T = decltype(type);
    const Tiling tiling{rows};
    auto* staged = static_cast<float*>(scratch(rows * staged_width<T>(w) * sizeof(float)));
    const auto row_at = [&](int64_t row) { return x + row * w.inputs; };
    parallel_for(tiling.tiles, kValuesPerThread / (6 * w.inputs), [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        tiling.stage<T>(tile, w, norm, row_at, staged);
      }
    });
    const int64_t grain = kValuesPerThread / (rows * w.inputs * kPanelWidth * kGroupPanels);
    parallel_for(group_count(w), grain, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        multiply_rows<T>(w, group, tiling, staged, residual, out);
      }
    });
  });
}

inline void linear(const Matrix& w, const float* x, int64_t rows, Norm norm, const float* residual,
                   float* out) {
  const int64_t blocks = ceil_div(rows, kBlockRows);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * rows / blocks, end = (block + 1) * rows / blocks;
    const int64_t at = first * w.outputs;
    multiply_block(w, x + first * w.inputs, end - first, norm, residual ? residual + at : nullptr,
                   out + at);
  }
}

}  // namespace specdecode::ISA
