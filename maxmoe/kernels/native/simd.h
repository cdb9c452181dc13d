// The vector unit that this build targets, and the register tile that suits it.
//
// Panels are made of 32-bit words. A word is one float, or, where the CPU multiplies bfloat16
// natively, two bfloat16 values that are neighbours along the contracted axis.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#define MAXMOE_INLINE inline __attribute__((always_inline))

namespace maxmoe {

// MAXMOE_EMULATE_AVX512_BF16 gives any CPU that build's panels and tiles, so that tests cover them.
#if defined(__AVX512F__) || defined(MAXMOE_EMULATE_AVX512_BF16)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

#if defined(__AVX512BF16__) || defined(MAXMOE_EMULATE_AVX512_BF16)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// Six rows of accumulators leave registers for one row of the right panel and a broadcast.
constexpr int kTileRows = 6;
constexpr int kTileColumns = kLanes * kTileVectors;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using Word = uint32_t;
using Words = Vector<Word>;
using Floats = Vector<float>;

template <class To>
MAXMOE_INLINE To Load(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <class From>
MAXMOE_INLINE void Store(void* to, From value) {
  std::memcpy(to, &value, sizeof(value));
}

template <class To, class From>
MAXMOE_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Load<To>(&value);
}

// sum + left * right in each lane; for pairs, the sum of both products.
template <bool kPairs>
MAXMOE_INLINE Floats MultiplyAdd(Words left, Words right, Floats sum) {
  if constexpr (!kPairs) {
    return sum + BitCast<Floats>(left) * BitCast<Floats>(right);
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, BitCast<__m512bh>(left), BitCast<__m512bh>(right));
#else
    sum += BitCast<Floats>(left & 0xffff0000u) * BitCast<Floats>(right & 0xffff0000u);
    return sum + BitCast<Floats>(left << 16) * BitCast<Floats>(right << 16);
#endif
  }
}

MAXMOE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

#if defined(__clang__)
#define MAXMOE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MAXMOE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Vector<Word, 4>{__VA_ARGS__})
#endif

MAXMOE_INLINE void Transpose(Vector<Word, 4> (&rows)[4]) {
  auto low01 = MAXMOE_SHUFFLE(rows[0], rows[1], 0, 4, 1, 5);
  auto high01 = MAXMOE_SHUFFLE(rows[0], rows[1], 2, 6, 3, 7);
  auto low23 = MAXMOE_SHUFFLE(rows[2], rows[3], 0, 4, 1, 5);
  auto high23 = MAXMOE_SHUFFLE(rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = MAXMOE_SHUFFLE(low01, low23, 0, 1, 4, 5);
  rows[1] = MAXMOE_SHUFFLE(low01, low23, 2, 3, 6, 7);
  rows[2] = MAXMOE_SHUFFLE(high01, high23, 0, 1, 4, 5);
  rows[3] = MAXMOE_SHUFFLE(high01, high23, 2, 3, 6, 7);
}

// N narrow integers, each extended to a word.
template <int N, class T>
MAXMOE_INLINE Vector<Word, N> Widen(const T* from) {
  // GCC splits __builtin_convertvector into halves; it compiles this loop to one instruction.
  Vector<Word, N> words;
#pragma GCC unroll 32
  for (int i = 0; i < N; ++i) words[i] = from[i];
  return words;
}

}  // namespace maxmoe
