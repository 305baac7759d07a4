// The packed form of a weight matrix: panels of two vectors' outputs, laid out along the inputs.
#pragma once

#include "codes.h"

namespace specdecode::ISA {

constexpr int kPanelWidth = 2 * kLanes;

INLINE int64_t panel_count(const Matrix& w) {
  return ceil_div(w.outputs, w.gated ? kLanes : kPanelWidth);
}

// A step is one pass of the inner loop. In int8 it takes two inputs and in w8a8 four, as the
// instructions do, and in 4 bits the eight of one word.
template <class T> constexpr int kStepInputs = kIsInt8<T> ? 2 : kIsW8a8<T> ? 4 : kIsFourBit<T> ? 8 : 1;
template <class T> constexpr int kStepSize = (kIsFourBit<T> ? 1 : kStepInputs<T>) * kPanelWidth;
template <class T> INLINE int64_t step_count(int64_t inputs) {
  return ceil_div(inputs, kStepInputs<T>);
}
template <class T> INLINE int64_t panel_size(const Matrix& w) {
  return step_count<T>(w.inputs) * kStepSize<T>;
}

// Where a weight stands in its panel. A bf16 word holds one value of each vector, so that a shift
// and a mask widen both.
template <class T> constexpr int64_t place(int64_t input, int column) {
  return input / kStepInputs<T> * kStepSize<T> + column * kStepInputs<T> + input % kStepInputs<T>;
}
template <> constexpr int64_t place<Bf16>(int64_t input, int column) {
  return input * kPanelWidth + column % kLanes * 2 + column / kLanes;
}

template <class T> INLINE void load_panel(const T* from, Vec& low, Vec& high) {
  low = load(from);
  high = load(from + kLanes);
}
INLINE void load_panel(const Bf16* from, Vec& low, Vec& high) {
  const auto pairs = read<Words>(from);
  low = Vec(pairs << 16);
  high = Vec(pairs & 0xffff0000);
}

// The row of the unpacked matrix that a column holds, or -1 for padding.
INLINE int64_t source_row(const Matrix& w, int64_t panel, int column) {
  const int64_t output = w.gated ? panel * kLanes + column % kLanes : panel * kPanelWidth + column;
  if (output >= w.outputs) return -1;
  return w.gated && column >= kLanes ? w.outputs + output : output;
}

template <class T> float int8_scale(const T* row, int64_t count) {
  Vec peak{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(row + i, count - i);
    peak = greater(peak, greater(v, -v));
  }
  return max_lane(peak) > 0 ? max_lane(peak) / 127 : 1;
}

template <class To, class From>
void pack_as(const Matrix& w, const From* rows, const float* bias) {
  for (int64_t panel = 0; panel < panel_count(w); ++panel) {
    const From* sources[kPanelWidth];
    float scales[kPanelWidth];
    for (int column = 0; column < kPanelWidth; ++column) {
      const int64_t row = source_row(w, panel, column);
      sources[column] = rows + greater<int64_t>(row, 0) * w.inputs;  // padding is never stored
      scales[column] = w.scales ? int8_scale(sources[column], w.inputs) : 1;
      if (w.scales) w.scales[panel * kPanelWidth + column] = scales[column];
      if (w.bias) w.bias[panel * kPanelWidth + column] = row < 0 ? 0 : bias[row];
    }
    To* to = static_cast<To*>(w.data) + panel * panel_size<To>(w);
    constexpr int64_t kBlock = 64;  // inputs at a time, so that the scattered writes stay in L1
    for (int64_t start = 0; start < w.inputs; start += kBlock) {
      for (int column = 0; column < kPanelWidth; ++column) {
        for (int64_t i = start; i < lesser(start + kBlock, w.inputs); ++i) {
          const float value = to_float(sources[column][i]);
          assign(to[place<To>(i, column)], kIsInt8<To> || kIsW8a8<To> ? value / scales[column] : value);
        }
      }
    }
  }
}

// Uses one thread and no shared state, so a draft can be packed while the engine serves. Weights
// that arrive quantized need only be moved, which specdecode_kernels/cpu/quantized.py does.
inline void pack(const Matrix& w, const void* rows, Format rows_format, const float* bias) {
  with_float_or_int8(w.format, [&](auto to) {
    with_float_type(rows_format, [&](auto from) {
      pack_as<decltype(to)>(w, static_cast<const decltype(from)*>(rows), bias);
    });
  });
}

// Reads rows back out, so that a tied embedding and head are held once.
inline void embed(const Matrix& w, const int64_t* ids, int64_t count, float* out) {
  with_float_or_int8(w.format, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < count; ++row) {
      const int64_t id = ids[row];
      const T* from = static_cast<const T*>(w.data) + id / kPanelWidth * panel_size<T>(w);
      const float scale = w.scales ? w.scales[id] : 1;
      for (int64_t i = 0; i < w.inputs; ++i) {
        out[row * w.inputs + i] = to_float(from[place<T>(i, id % kPanelWidth)]) * scale;
      }
    }
  });
}

}  // namespace specdecode::ISA
