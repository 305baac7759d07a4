// The formats in which checkpoints publish quantized weights, and how they widen in registers.
#pragma once

#include "vector.h"

namespace specdecode::ISA {

struct E4m3 { uint8_t bits; };
// Eight inputs of one output, the first in the lowest bits.
struct Int4 { uint32_t codes; };
struct E2m1 { uint32_t codes; };

template <class T> constexpr bool kIsInt8 = false;
template <> constexpr bool kIsInt8<int8_t> = true;
template <class T> constexpr bool kIsW8a8 = false;
template <> constexpr bool kIsW8a8<W8a8> = true;
template <class T> constexpr bool kIsE2m1 = false;
template <> constexpr bool kIsE2m1<E2m1> = true;
template <class T> constexpr bool kIsFourBit = kIsE2m1<T>;
template <> constexpr bool kIsFourBit<Int4> = true;

template <class Body> void with_type(Format format, const Body& body) {
  if (format == Format::fp8) body(E4m3{});
  else if (format == Format::int4) body(Int4{});
  else if (format == Format::e2m1) body(E2m1{});
  else with_float_or_int8(format, body);
}

// Two 16-bit values in each lane.
using Halves = uint16_t __attribute__((vector_size(kLanes * 4)));

// An e4m3 number whose bits are shifted into an fp16 comes out this many times too small.
constexpr float kE4m3Factor = 256;

// `signed_bytes` hold e4m3 numbers. The shift leaves a copy of the sign to be masked out.
template <class Integers> INLINE Integers e4m3_as_f16(Integers signed_bytes) {
  return signed_bytes << 7 & 0xbf80;
}

// Two vectors of e4m3 numbers, each divided by kE4m3Factor.
INLINE void load_panel(const E4m3* from, Vec& low, Vec& high) {
  const Halves both = e4m3_as_f16(Halves(load_pairs(reinterpret_cast<const int8_t*>(from))));
#if defined(__AVX512F__)
  low = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, __m512i(both), 0));
  high = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, __m512i(both), 1));
#elif defined(__AVX2__)
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(both)));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(both), 1));
#else
  F16 halves[2 * kLanes];
  std::memcpy(halves, &both, sizeof halves);
  low = load(halves), high = load(halves + kLanes);
#endif
}

// Two vectors of scales, from the `at`-th on.
INLINE void load_scales(const Groups& groups, int64_t at, Vec& low, Vec& high) {
  const auto load_both = [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(groups.scales) + at;
    low = load(from), high = load(from + kLanes);
  };
  if (groups.format == Format::bf16) return load_both(Bf16{});
  if (groups.format == Format::f16) return load_both(F16{});
  if (groups.format == Format::f32) return load_both(float{});
  if (groups.format == Format::fp8) {
    load_panel(static_cast<const E4m3*>(groups.scales) + at, low, high);
    low *= kE4m3Factor, high *= kE4m3Factor;
    return;
  }
  // An e8m0 number is an fp32's exponent. The smallest, 2^-127, becomes zero.
  const auto* exponents = static_cast<const int8_t*>(groups.scales) + at;
  low = Vec(Words(widen(exponents) & 0xff) << 23);
  high = Vec(Words(widen(exponents + kLanes) & 0xff) << 23);
}

// For each lane's word, the codes of inputs `pair` and `pair + 4`, as 16-bit integers.
INLINE Ints load_codes(const Int4* from, int pair) {
  const Halves shifted = read<Halves>(from) >> 4 * pair;
  return Ints(pair == 3 ? shifted : shifted & 0xf);
}

// Twice an e2m1 number is an integer, which is looked up into the high byte of its 16 bits.
constexpr float kE2m1Factor = 512;

INLINE Ints load_codes(const E2m1* from, int pair) {
#define DOUBLED_E2M1 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
  using Table = int8_t __attribute__((vector_size(kLanes * 4)));
  const Halves words = read<Halves>(from);
  const Halves codes = (pair == 3 ? words >> 4 : words << (8 - 4 * pair)) & 0xf00;
#if defined(__AVX512F__)
  const Table table{DOUBLED_E2M1, DOUBLED_E2M1, DOUBLED_E2M1, DOUBLED_E2M1};
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(__AVX2__)
  return Ints(_mm256_shuffle_epi8(__m256i(Table{DOUBLED_E2M1, DOUBLED_E2M1}), __m256i(codes)));
#else
  const Table table{DOUBLED_E2M1};
  Halves values;
  for (int i = 0; i < 2 * kLanes; ++i) values[i] = table[codes[i] >> 8] * 256;
  return Ints(values);
#endif
#undef DOUBLED_E2M1
}

}  // namespace specdecode::ISA
