// Number formats in memory. Each decodes N neighbours to the bit patterns of N floats.
#pragma once

#include "simd.h"

namespace maxmoe {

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

  // Rounds to nearest, ties to even.
  static MAXMOE_INLINE Stored Encode(float value) {
    Word bits = BitCast<Word>(value);
    Word rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return value == value ? rounded : 0x7fc0u;
  }
};

}  // namespace maxmoe
