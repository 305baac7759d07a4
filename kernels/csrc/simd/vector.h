// One vector type for each instruction set, and the number formats that load into it.
//
// Everything under simd/ is in the ISA namespace and calls no standard template. Otherwise the
// linker could merge an AVX-512 copy of some inline function into the portable path.
#pragma once

#include <cstdint>
#include <cstring>

#include "../ops.h"
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace specdecode::ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
constexpr int kLanes = 4;
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T> INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T greater(T a, T b) { return a < b ? b : a; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T> INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Ints lane_numbers() { return Ints{EVEN_LANES} / 2; }

INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Sums neighbouring lanes: those of `a` fill the low half, those of `b` the high half.
INLINE Vec add_pairs(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, EVEN_LANES) + __builtin_shufflevector(a, b, ODD_LANES);
#else
  return __builtin_shuffle(a, b, Ints{EVEN_LANES}) + __builtin_shuffle(a, b, Ints{ODD_LANES});
#endif
}

INLINE float sum_lanes(Vec v) {
  UNROLL for (int width = kLanes; width > 1; width /= 2) v = add_pairs(v, v);
  return v[0];
}

// Lane i gets sum_lanes(v[i]). It overwrites `v`.
INLINE Vec sum_lanes_of_each(Vec (&v)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The same additions. Moving a value between a vector's halves is slow, so that comes last.
  const auto pairs = [](Vec a, Vec b) -> Vec {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  const Vec a = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  const Vec b = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return _mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21);
#else
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    UNROLL for (int j = 0; j < width; ++j) v[j] = add_pairs(v[2 * j], v[2 * j + 1]);
  }
  return v[0];
#endif
}

INLINE float max_lane(Vec v) {
  float best = v[0];
  for (int lane = 1; lane < kLanes; ++lane) best = greater(best, v[lane]);
  return best;
}

struct Bf16 { uint16_t bits; };
struct F16 { uint16_t bits; };
// An int8 weight for inputs of 8 bits. It is held unsigned, as the instructions want one side to be.
struct W8a8 { uint8_t biased; };
constexpr int kW8a8Bias = 128;

INLINE float to_float(float x) { return x; }
INLINE float to_float(int8_t x) { return x; }
INLINE float to_float(W8a8 x) { return x.biased - kW8a8Bias; }
INLINE float to_float(Bf16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return read<float>(&bits);
}
INLINE float to_float(F16 x) {
  const uint32_t shifted = uint32_t(x.bits & 0x7fff) << 13;
  const uint32_t special = shifted | 0x7f800000;
  const float size =
      shifted >= 0x0f800000 ? read<float>(&special) : read<float>(&shifted) * 0x1p112f;
  return x.bits & 0x8000 ? -size : size;
}

// These round to the nearest value, and to the even one in a tie.
INLINE void assign(float& to, float x) { to = x; }
INLINE void assign(int8_t& to, float x) { to = int8_t((x + 0x1.8p23f) - 0x1.8p23f); }
INLINE void assign(W8a8& to, float x) { to.biased = int((x + 0x1.8p23f) - 0x1.8p23f) + kW8a8Bias; }
INLINE void assign(Bf16& to, float x) {
  const auto bits = read<uint32_t>(&x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void assign(F16& to, float x) {
  const float size = __builtin_fabsf(x);
  const auto bits = read<uint32_t>(&size);
  uint32_t half;
  if (!(size < 65520.f)) half = x != x ? 0x7e00 : 0x7c00;
  else if (size < 0x1p-14f) half = uint32_t((size * 0x1p24f + 0x1p23f) - 0x1p23f);
  else half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  to.bits = half | (read<uint32_t>(&x) >> 16 & 0x8000);
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
#if defined(__AVX512F__)
// The masked forms, because GCC 12 warns about the undefined source in the plain ones.
INLINE Vec load(const F16* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
INLINE Words widen(const Bf16* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from)));
}
INLINE Ints widen(const int8_t* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
}
#elif defined(__AVX2__)
INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Words widen(const Bf16* from) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
INLINE Ints widen(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
#else
INLINE Vec load(const F16* from) {
  return Vec{to_float(from[0]), to_float(from[1]), to_float(from[2]), to_float(from[3])};
}
INLINE Words widen(const Bf16* from) { return __builtin_convertvector(read<Shorts>(from), Words); }
INLINE Ints widen(const int8_t* from) { return __builtin_convertvector(read<Bytes>(from), Ints); }
#endif
INLINE Vec load(const Bf16* from) { return Vec(widen(from) << 16); }
INLINE Vec load(const int8_t* from) { return __builtin_convertvector(widen(from), Vec); }

// Each lane holds two signed 16-bit values. `multiply_add_pairs` adds both products to a lane's sum.
#if defined(__AVX512F__)
INLINE Ints load_pairs(const int8_t* from) { return Ints(_mm512_cvtepi8_epi16(read<__m256i>(from))); }
#elif defined(__AVX2__)
INLINE Ints load_pairs(const int8_t* from) { return Ints(_mm256_cvtepi8_epi16(read<__m128i>(from))); }
#else
INLINE Ints load_pairs(const int8_t* from) {
  using Narrow = int8_t __attribute__((vector_size(kLanes * 2)));
  using Wide = int16_t __attribute__((vector_size(kLanes * 4)));
  return Ints(__builtin_convertvector(read<Narrow>(from), Wide));
}
#endif

INLINE Ints multiply_add_pairs(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  // Given intrinsics, GCC does a tile's multiplications first, and spills its sums to make room.
  Ints products;
  asm volatile("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
  const auto low = [](Ints v) { return Ints(Words(v) << 16) >> 16; };
  sum += low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

// Each lane holds four bytes, unsigned in `weights` and signed in `inputs`, whose four products are
// added to its sum. Without VNNI, each pair of products must add up within 16 bits.
INLINE Ints multiply_add_quads(Ints weights, Ints inputs, Ints sum) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#elif defined(__AVX2__)
  static const Ints ones = 0x10001 + Ints{};
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products) : "v"(weights), "v"(inputs), "m"(ones));
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += (weights >> shift & 0xff) * (Ints(Words(inputs) << (24 - shift)) >> 24);
  }
#endif
  return sum;
}

// Loads no more than `count` values; the other lanes get `filler`.
template <class T> INLINE Vec load(const T* from, int64_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = lane < count ? to_float(from[lane]) : filler;
  }
  return load(lanes);
}

INLINE void store(float* to, Vec v, int64_t count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) std::memcpy(to, &v, sizeof v);
  else for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

// Calls `body` with a value of the C++ type that stands for `format`.
template <class Body> void with_float_type(Format format, const Body& body) {
  if (format == Format::bf16) body(Bf16{});
  else if (format == Format::f16) body(F16{});
  else body(float{});
}

template <class Body> void with_float_or_int8(Format format, const Body& body) {
  if (format == Format::int8) body(int8_t{});
  else if (format == Format::w8a8) body(W8a8{});
  else with_float_type(format, body);
}

}  // namespace specdecode::ISA
