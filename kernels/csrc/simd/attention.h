// Rotary embedding, the KV write, and attention over pages and trees.
//
// A query first lists the slots that it sees, in position order, and then works on that list alone.
// So a tree node gets the bits that plain decoding of its path would give.
#pragma once

#include "../threads.h"
#include "functions.h"

namespace specdecode::ISA {

INLINE int64_t planes(const Attention& a) { return (a.latent ? 1 : 2) * a.kv_heads; }
INLINE int64_t qkv_width(const Attention& a) { return (a.heads + planes(a)) * a.head_dim; }

INLINE void rotate(float* head, int64_t head_dim, Norm norm, const float* rotation) {
  if (norm.weight) normalize(head, head_dim, norm, head);
  const int64_t half = head_dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec a = load(head + i, left), b = load(head + half + i, left);
    const Vec cos = load(rotation + i, left), sin = load(rotation + half + i, left);
    store(head + i, a * cos - b * sin, left);
    store(head + half + i, b * cos + a * sin, left);
  }
}

inline void rotate_and_store(float* qkv, const Attention& a, const Layout& layout,
                             const Cache& cache) {
  with_float_type(cache.format, [&](auto type) {
    using T = decltype(type);
    const int64_t dim = a.head_dim;
    parallel_for(layout.tokens, kValuesPerThread / qkv_width(a), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* row = qkv + token * qkv_width(a);
        const float* rotation = a.rotation + layout.positions[token] * (dim - a.latent);
        for (int64_t head = 0; head < a.heads + a.kv_heads; ++head) {
          const Norm norm = head < a.heads ? a.query_norm : a.key_norm;
          rotate(row + head * dim + a.latent, dim - a.latent, norm, rotation);
        }
        for (int64_t plane = 0; plane < planes(a); ++plane) {
          const float* from = row + (a.heads + plane) * dim;
          T* to = static_cast<T*>(cache.data) + (plane * cache.slots + layout.slots[token]) * dim;
          for (int64_t i = 0; i < dim; ++i) assign(to[i], from[i]);
        }
      }
    });
  });
}

// Lists the slots that `token` sees, and returns how many.
INLINE int64_t list_slots(const Layout& layout, int64_t sequence, int64_t token, int64_t* slots) {
  const int64_t* pages = layout.page_table + sequence * layout.page_table_width;
  const int64_t size = layout.page_size, tree_start = layout.tree_starts[sequence];
  const int64_t causal = lesser(layout.positions[token] + 1, tree_start);
  int64_t count = 0;
  for (int64_t page = 0; count < causal; ++page) {
    const int64_t used = lesser(size, causal - count), first = pages[page] * size;
    for (int64_t i = 0; i < used; ++i) slots[count + i] = first + i;
    count += used;
  }
  for (uint64_t nodes = layout.ancestors[token]; nodes; nodes &= nodes - 1) {
    const int64_t index = tree_start + __builtin_ctzll(nodes);
    slots[count++] = pages[index / size] * size + index % size;
  }
  return count;
}

// One query's dot products with kLanes keys.
template <class T>
INLINE Vec score_keys(const float* query, const T* keys, const int64_t* slots, int64_t dim) {
  Vec sums[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= dim; i += kLanes) {
    const Vec part = load(query + i);
    UNROLL for (int key = 0; key < kLanes; ++key) {
      sums[key] = multiply_add(part, load(keys + slots[key] * dim + i), sums[key]);
    }
  }
  if (i < dim) {
    const Vec part = load(query + i, dim - i);
    UNROLL for (int key = 0; key < kLanes; ++key) {
      sums[key] = multiply_add(part, load(keys + slots[key] * dim + i, dim - i), sums[key]);
    }
  }
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    UNROLL for (int j = 0; j < width; ++j) sums[j] = add_pairs(sums[2 * j], sums[2 * j + 1]);
  }
  return sums[0];
}

// `slots` and `weights` have room for `count` rounded up to whole vectors.
template <class T>
void attend_head(const float* query, const T* keys, const T* values, const Attention& a,
                 int64_t* slots, int64_t count, float* weights, float* out) {
  const int64_t dim = a.head_dim, value_dim = a.latent ? a.latent : dim;
  for (int64_t i = count; i < count + kLanes; ++i) slots[i] = slots[0];
  Vec peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    UNROLL for (int key = 0; key < kLanes; ++key) {
      for (size_t byte = 0; byte < dim * sizeof(T); byte += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(values + slots[i + key] * dim) + byte, 0, 2);
      }
    }
    Vec scores = score_keys(query, keys, slots + i, dim) * a.scale;
    scores = lane_numbers() < int32_t(count - i) ? scores : splat(-kInfinity);
    peaks = greater(peaks, scores);
    store(weights + i, scores);
  }
  const float peak = max_lane(peaks);
  Vec totals{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp(load(weights + i) - peak);
    totals += weight;
    store(weights + i, weight);
  }
  const float total = sum_lanes(totals);

  constexpr int kChains = kLanes == 16 ? 4 : 8;  // independent sums hide the adder's latency
  int64_t d = 0;
  for (; d + kChains * kLanes <= value_dim; d += kChains * kLanes) {
    Vec sums[kChains] = {};
    for (int64_t i = 0; i < count; ++i) {
      const T* value = values + slots[i] * dim + d;
      UNROLL for (int c = 0; c < kChains; ++c) {
        sums[c] = multiply_add(splat(weights[i]), load(value + c * kLanes), sums[c]);
      }
    }
    UNROLL for (int c = 0; c < kChains; ++c) store(out + d + c * kLanes, sums[c] / total);
  }
  for (; d < value_dim; d += kLanes) {
    Vec sum{};
    for (int64_t i = 0; i < count; ++i) {
      sum = multiply_add(splat(weights[i]), load(values + slots[i] * dim + d, value_dim - d),
                         sum);
    }
    store(out + d, sum / total, value_dim - d);
  }
}

inline void attend(const float* qkv, const Attention& a, const Layout& layout, const Cache& cache,
                   float* out) {
  const int64_t dim = a.head_dim, group = a.heads / a.kv_heads;
  const int64_t room = layout.page_table_width * layout.page_size + kLanes;
  with_float_type(cache.format, [&](auto type) {
    using T = decltype(type);
    // Head by head, so that neighbouring items read the same keys.
    parallel_for(a.heads * layout.tokens, 1, [&](int64_t begin, int64_t end) {
      auto* slots = static_cast<int64_t*>(scratch(room * (sizeof(int64_t) + sizeof(float))));
      auto* weights = reinterpret_cast<float*>(slots + room);
      int64_t sequence = 0;
      for (int64_t item = begin; item < end; ++item) {
        const int64_t head = item / layout.tokens, token = item % layout.tokens;
        if (token == 0) sequence = 0;
        while (token >= layout.query_offsets[sequence + 1]) ++sequence;
        const int64_t count = list_slots(layout, sequence, token, slots);
        const int64_t skipped = greater(lesser(a.first, count - 1), a.window ? count - a.window : 0);
        const T* keys = static_cast<const T*>(cache.data) + head / group * cache.slots * dim;
        const T* values = a.latent ? keys : keys + a.kv_heads * cache.slots * dim;
        attend_head(qkv + token * qkv_width(a) + head * dim, keys, values, a, slots + skipped,
                    count - skipped, weights,
                    out + (token * a.heads + head) * (a.latent ? a.latent : dim));
      }
    });
  });
}

}  // namespace specdecode::ISA
