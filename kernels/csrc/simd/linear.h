// norm -> matmul -> scale, bias, gated activation and residual, in one pass over the weights.
//
// Each lane sums one output over the inputs in order. So a result has the same bits whatever the
// number of rows, the tile that it falls in, or the thread that computes it.
#pragma once

#include "../threads.h"
#include "functions.h"
#include "panels.h"

namespace specdecode::ISA {

// A tile's sums stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int kTileSums = kLanes == 16 ? 24 : 12;
constexpr int kTallestTile = kTileSums / 2;
// Threads take panels in groups. Reading several at once keeps more cache misses in flight.
constexpr int kGroupPanels = 2;
constexpr int64_t kPrefetchBytes = 2048;

struct Tile {
  const Matrix& w;
  const float* x;  // [input][row]
  const float* residual;
  float* out;
  int64_t panel;
  const char* ahead;  // weights to prefetch, `ahead_stride` bytes further on for each input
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

template <class T, int Rows, int Panels>
void multiply_tile(const Tile& tile) {
  const int64_t inputs = tile.w.inputs, panel_size = inputs * kPanelWidth;
  const T* weights = static_cast<const T*>(tile.w.data) + tile.panel * panel_size;
  const float* x = tile.x;
  const char* ahead = tile.ahead;
  Vec sums[Rows][Panels][2] = {};
  for (int64_t i = 0; i < inputs; ++i) {
    Vec low[Panels], high[Panels];
    UNROLL for (int p = 0; p < Panels; ++p) {
      UNROLL for (size_t line = 0; line < kPanelWidth * sizeof(T); line += 64) {
        __builtin_prefetch(ahead + p * panel_size * sizeof(T) + line, 0, 2);
      }
      load_panel(weights + p * panel_size, low[p], high[p]);
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec input = splat(x[row]);
      UNROLL for (int p = 0; p < Panels; ++p) {
        sums[row][p][0] = multiply_add(input, low[p], sums[row][p][0]);
        sums[row][p][1] = multiply_add(input, high[p], sums[row][p][1]);
      }
    }
    weights += kPanelWidth, x += Rows, ahead += tile.ahead_stride;
  }
  Vec results[Rows][Panels][2];  // a copy, so that the loop above indexes only with constants
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      results[row][p][0] = sums[row][p][0], results[row][p][1] = sums[row][p][1];
    }
  }
  for (int i = 0; i < Rows * Panels; ++i) {
    const Vec* result = results[i / Panels][i % Panels];
    finish(tile, tile.panel + i % Panels, i / Panels, result[0], result[1]);
  }
}

// Multiplies `rows` rows by `panels` panels, in the widest tiles that fit the registers.
template <class T, int Rows = kTallestTile>
void multiply_group(Tile tile, int rows, int panels) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_group<T, Rows - 1>(tile, rows, panels);
  }
  if constexpr (Rows * kGroupPanels * 2 <= kTileSums - (kLanes == 16 ? 0 : 4)) {
    if (panels == kGroupPanels) return multiply_tile<T, Rows, kGroupPanels>(tile);
  }
  for (int p = 0; p < panels; ++p) {
    multiply_tile<T, Rows, 1>(tile);
    tile.panel += 1;
    tile.ahead += tile.w.inputs * kPanelWidth * sizeof(T);
  }
}

// Rows are shared evenly among tiles, and interleaved so that a tile reads one stream.
struct Tiling {
  int64_t rows, tiles = rows <= kTallestTile ? 1 : ceil_div(rows, 6);

  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }

  template <class RowAt>
  void interleave(int64_t tile, int64_t width, Norm norm, const RowAt& row_at, float* inputs) const {
    const int64_t first = first_row(tile), height = first_row(tile + 1) - first;
    float* to = inputs + first * width;
    if (height == 1) return normalize(row_at(first), width, norm, to);
    for (int64_t row = 0; row < height; ++row) {
      normalize(row_at(first + row), width, norm, to + row, height);
    }
  }
};

INLINE int64_t group_count(const Matrix& w) { return ceil_div(panel_count(w), kGroupPanels); }

// All rows by one group of panels.
template <class T>
void multiply_rows(const Matrix& w, int64_t group, const Tiling& tiling, const float* inputs,
                   const float* residual, float* out) {
  constexpr int64_t kInputBytes = kPanelWidth * sizeof(T);
  const int64_t panel = group * kGroupPanels, panel_bytes = w.inputs * kInputBytes;
  const int panels = lesser<int64_t>(kGroupPanels, panel_count(w) - panel);
  const char* weights = static_cast<const char*>(w.data) + panel * panel_bytes;
  for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
    // A lone tile prefetches just ahead of itself. Several each fetch a share of the next
    // group, so that memory stays busy while they work on this one from the cache.
    const int64_t stride = ceil_div(kInputBytes, tiling.tiles);
    const char* ahead = tiling.tiles == 1 ? weights + kPrefetchBytes
                                          : weights + kGroupPanels * panel_bytes +
                                                lesser(tile * stride, kInputBytes - stride) * w.inputs;
    const int64_t first = tiling.first_row(tile), at = first * w.outputs;
    multiply_group<T>({w, inputs + first * w.inputs, residual ? residual + at : nullptr, out + at,
                       panel, ahead, stride},
                      tiling.first_row(tile + 1) - first, panels);
  }
}

inline void linear(const Matrix& w, const float* x, int64_t rows, Norm norm, const float* residual,
                   float* out) {
  if (rows == 0) return;
  const Tiling tiling{rows};
  auto* inputs = static_cast<float*>(scratch(rows * w.inputs * sizeof(float)));
  const auto row_at = [&](int64_t row) { return x + row * w.inputs; };
  parallel_for(tiling.tiles, kValuesPerThread / (6 * w.inputs), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      tiling.interleave(tile, w.inputs, norm, row_at, inputs);
    }
  });
  with_type(w.format, [&](auto type) {
    const int64_t grain = kValuesPerThread / (rows * w.inputs * kPanelWidth * kGroupPanels);
    parallel_for(group_count(w), grain, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        multiply_rows<decltype(type)>(w, group, tiling, inputs, residual, out);
      }
    });
  });
}

}  // namespace specdecode::ISA
