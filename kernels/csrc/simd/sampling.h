// Gumbel-max sampling with counter-based noise. reference/sampling.py states the same rules.
#pragma once

#include "../threads.h"
#include "functions.h"

namespace specdecode::ISA {

template <class T> INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

INLINE Vec gumbel(Words bits) {
  const Vec whole = __builtin_convertvector(Ints(bits >> 1), Vec);
  const Vec u = lesser((whole + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  // -log(1 - u). Small u makes the large noise that rare tokens need, so it must not round away.
  return -log(u < 0.25f ? log_ratio(u / (2 - u)) : -log(1 - u));
}

// The highest cut-off such that the logits at or above it weigh at least `needed`.
// Bisects over the floats' bit patterns, which needs no sort and keeps ties together.
template <class Weight>
float find_cutoff(const float* logits, int64_t size, float peak, float needed, const Weight& weight) {
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  const auto to_key = [&](float x) -> int64_t { return flip(read<int32_t>(&x)); };
  const auto from_key = [&](int64_t key) {
    const int32_t bits = flip(int32_t(key));
    return read<float>(&bits);
  };
  int64_t low = to_key(-kInfinity), high = to_key(peak);
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    const float cutoff = from_key(middle);
    Vec total{};
    for (int64_t i = 0; i < size; i += kLanes) total += load(logits + i) >= cutoff ? weight(i) : Vec{};
    if (sum_lanes(total) >= needed) low = middle;
    else high = middle - 1;
  }
  return from_key(low);
}

// Turns logits into logit + temperature * noise, or -inf for tokens that a cut-off removes.
inline void perturb(float* logits, int64_t vocab, const int32_t* ids, float peak,
                    const Draws& draws, int64_t row, float* masses) {
  const int64_t size = ceil_div(vocab, kLanes) * kLanes;
  const float temperature = draws.temperature[row];
  float cutoff = -kInfinity;
  if (const int64_t k = draws.top_k[row]; k > 0 && k < size) {
    cutoff = find_cutoff(logits, size, peak, k, [](int64_t) { return splat(1); });
  }
  if (draws.top_p[row] < 1) {
    Vec total{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec logit = load(logits + i);
      const Vec mass = logit >= cutoff ? exp((logit - peak) / temperature) : Vec{};
      total += mass;
      store(masses + i, mass);
    }
    const float needed = draws.top_p[row] * sum_lanes(total);
    const auto mass = [&](int64_t i) { return load(masses + i); };
    cutoff = greater(cutoff, find_cutoff(logits, size, peak, needed, mass));
  }
  if (draws.min_p[row] > 0) {
    cutoff = greater(cutoff, peak + temperature * __builtin_logf(draws.min_p[row]));
  }
  const uint64_t stream = draws.stream[row];
  const uint32_t first_key = mix(uint32_t(stream) + uint32_t(draws.position[row]) * 0x9e3779b9u);
  const uint32_t second_key = mix(uint32_t(stream >> 32) ^ first_key);
  for (int64_t i = 0; i < size; i += kLanes) {
    Words tokens = Words(lane_numbers() + int32_t(i));
    if (ids && i + kLanes <= vocab) tokens = read<Words>(ids + i);
    else if (ids) for (int lane = 0; i + lane < vocab; ++lane) tokens[lane] = ids[i + lane];
    const Vec noise = gumbel(mix(mix(tokens ^ first_key) + second_key));
    const Vec logit = load(logits + i);
    store(logits + i, logit >= cutoff ? logit + temperature * noise : splat(-kInfinity));
  }
}

// The first place that holds the highest score.
INLINE int64_t find_best(const float* scores, int64_t size) {
  Vec best = splat(-kInfinity);
  Ints where{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(scores + i);
    where = v > best ? lane_numbers() + int32_t(i) : where;
    best = greater(best, v);
  }
  const float peak = max_lane(best);
  int64_t first = size;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (best[lane] == peak) first = lesser<int64_t>(first, where[lane]);
  }
  return first;
}

inline void choose(const float* logits, int64_t rows, int64_t vocab, const int32_t* ids,
                   const Draws& draws, int64_t count, float sharpness, int64_t* all_tokens,
                   float* all_probabilities) {
  const int64_t size = ceil_div(vocab, kLanes) * kLanes;
  parallel_for(rows, kValuesPerThread / vocab, [&](int64_t begin, int64_t end) {
    auto* scores = static_cast<float*>(scratch(2 * size * sizeof(float)));
    for (int64_t row = begin; row < end; ++row) {
      int64_t* tokens = all_tokens + row * count;
      float* probabilities = all_probabilities + row * count;
      for (int64_t rank = 0; rank < count; ++rank) tokens[rank] = -1, probabilities[rank] = 0;

      Vec peaks = splat(-kInfinity);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec logit = load(logits + row * vocab + i, vocab - i, -kInfinity);
        peaks = logit == logit ? greater(peaks, logit) : splat(kInfinity);
        store(scores + i, logit);
      }
      const float peak = max_lane(peaks);
      if (peak == kInfinity || peak == -kInfinity) continue;
      if (draws.temperature[row] > 0) perturb(scores, vocab, ids, peak, draws, row, scores + size);

      int64_t token = find_best(scores, size);
      const float top = scores[token];
      Vec totals{};
      for (int64_t i = 0; i < size; i += kLanes) totals += exp((load(scores + i) - top) * sharpness);
      for (int64_t rank = 0; rank < count && scores[token] > -kInfinity; ++rank) {
        tokens[rank] = ids ? ids[token] : token;
        probabilities[rank] = __builtin_expf((scores[token] - top) * sharpness) / sum_lanes(totals);
        scores[token] = -kInfinity;
        if (rank + 1 < count) token = find_best(scores, size);
      }
    }
  });
}

}  // namespace specdecode::ISA
