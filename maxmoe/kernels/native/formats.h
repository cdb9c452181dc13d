// Number formats in memory. Each decodes N neighbours to the bit patterns of N floats.
#pragma once

#include "simd.h"

namespace maxmoe {

// To nearest, ties to even. The results are still floats' bit patterns.
template <int N>
MAXMOE_INLINE Vector<Word, N> RoundToBfloat16(Vector<Word, N> bits) {
  auto value = BitCast<Vector<float, N>>(bits);
  auto is_nan = BitCast<Vector<Word, N>>(value != value);
  return ((bits + 0x7fffu + ((bits >> 16) & 1u)) | is_nan) & 0xffff0000u;
}

struct Float32 {
  using Stored = uint32_t;
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from) {
    return Load<Vector<Word, N>>(from);
  }
};

struct Bfloat16 {
  using Stored = uint16_t;
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from) {
    return Widen<N>(from) << 16;
  }

  static MAXMOE_INLINE void Encode(Floats values, Stored* to) {
    Words high = RoundToBfloat16<kLanes>(BitCast<Words>(values)) >> 16;
    Store(to, __builtin_convertvector(high, Vector<Stored>));
  }
};

// float32 in memory, read as the nearest bfloat16.
struct RoundedFloat32 {
  using Stored = uint32_t;
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from) {
    return RoundToBfloat16<N>(Load<Vector<Word, N>>(from));
  }
};

// An 8-bit float. Subnormals go through integers, since XLA's threads flush subnormal floats to zero.
template <int kMantissaBits, int kBias, Word kFirstSpecial>
struct Float8 {
  using Stored = uint8_t;
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from) {
    using Bits = Vector<Word, N>;
    Bits byte = Widen<N>(from), magnitude = byte & 0x7f;
    Bits normal = (magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23);
    auto counted = __builtin_convertvector(BitCast<Vector<int32_t, N>>(magnitude), Vector<float, N>);
    Bits subnormal = BitCast<Bits>(counted * (1.0f / (1 << (kBias - 1 + kMantissaBits))));
    Bits is_subnormal = BitCast<Bits>(counted < float{1 << kMantissaBits});
    Bits is_special = BitCast<Bits>(counted >= float{kFirstSpecial});
    return (subnormal & is_subnormal) | (normal & ~is_subnormal) | (is_special & 0x7f800000) | ((byte & 0x80) << 24);
  }
};
using Float8E4M3 = Float8<3, 7, 0x7f>;
using Float8E5M2 = Float8<2, 15, 0x7c>;

struct Int8 {
  using Stored = int8_t;
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from) {
    auto integers = BitCast<Vector<int32_t, N>>(Widen<N>(from));
    return BitCast<Vector<Word, N>>(__builtin_convertvector(integers, Vector<float, N>));
  }
};

}  // namespace maxmoe
