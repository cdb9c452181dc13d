// Copies blocks of the operands into the panels that the register tile reads.
//
// Both operands are described as outer x depth, where depth is the contracted axis. Either axis may
// be the contiguous one, which is all that tells the three products apart.
#pragma once

#include <algorithm>
#include <type_traits>

#include "formats.h"

namespace maxmoe {

constexpr int kBlockDepth = 512;                 // Words of depth in one pass over the output.
constexpr int kBlockRows = 8 * kTileRows;        // Rows of the left operand packed at a time.
constexpr int kLeftRowStride = kBlockDepth + 16; // Off a power of two, so rows use other cache sets.
constexpr int kLookAhead = 8;                    // Source rows between a prefetch and its use.
constexpr int kTransposedSide = kLanes == 16 ? 16 : 4;

struct Block {
  const char* data;
  int64_t stride;  // Bytes between neighbours on the axis that is not contiguous.
  int64_t outer, depth;
};

using Packer = void (*)(Block, Word*);

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Words of depth that a right panel occupies: room for whole transposes, and off a power of two.
constexpr int64_t RightStride(int64_t words) { return CeilDiv(words, kLanes) * kLanes + 1; }

// AMX reads panels that are 16 wide, in squares of 16 x 16 words. Two panels make a tile.
constexpr int kSquareSide = 16, kSquareWords = kSquareSide * kSquareSide;

// Words from one such panel to the next: whole squares, and off a power of two.
constexpr int64_t SquaresStride(int64_t words) { return CeilDiv(words, kSquareSide) * kSquareWords + kSquareSide; }

// The nearest bfloat16 of each value.
MAXMOE_INLINE Vector<uint16_t> Rounded(Floats values) {
#if defined(__AVX512BF16__)
  return BitCast<Vector<uint16_t>>(_mm512_cvtneps_pbh(values));
#else
  Bfloat16::Stored rounded[kLanes];
  Bfloat16::Encode(values, rounded);
  return Load<Vector<uint16_t>>(rounded);
#endif
}

// The nearest bfloat16 of each value of `low`, and then of `high`.
MAXMOE_INLINE Words RoundedPairs(Floats low, Floats high) {
#if defined(__AVX512BF16__)
  return BitCast<Words>(_mm512_cvtne2ps_pbh(high, low));
#else
  const Vector<uint16_t> halves[2] = {Rounded(low), Rounded(high)};
  return Load<Words>(halves);
#endif
}

template <class Format, bool kPairs>
struct Packers {
  using Stored = typename Format::Stored;
  static constexpr int kPerWord = kPairs ? 2 : 1;

  static MAXMOE_INLINE const Stored* Line(const Block& block, int64_t index) {
    return reinterpret_cast<const Stored*>(block.data + index * block.stride);
  }

  static MAXMOE_INLINE void Prefetch(const Block& block, int64_t line, int64_t elements) {
    for (int64_t i = 0; i < elements; i += 64 / sizeof(Stored)) __builtin_prefetch(Line(block, line) + i);
  }

  static MAXMOE_INLINE void PrefetchAt(const Stored* start, int elements) {
    for (int i = 0; i < elements; i += 64 / sizeof(Stored)) __builtin_prefetch(start + i, 0, 2);
  }

  // N floats, of which the source holds `available`; the rest are zero.
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> Decode(const Stored* from, int64_t available) {
    if (__builtin_expect(available >= N, 1)) return Format::template Decode<N>(from);
    auto padded = LoadFirst<Vector<Stored, N>>(from, available * int64_t{sizeof(Stored)});
    Stored values[N];
    Store(values, padded);
    return Format::template Decode<N>(values);
  }

  // N words along the depth of one outer index, where depth is contiguous.
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> AlongDepth(const Block& block, int64_t outer, int64_t word) {
    const Stored* from = Line(block, outer) + word * kPerWord;
    int64_t available = block.depth - word * kPerWord;
    if constexpr (!kPairs) {
      return Decode<N>(from, available);
    } else {
      if constexpr (std::is_same_v<Format, Bfloat16>) {
        return LoadFirst<Vector<Word, N>>(from, 2 * available);
      } else if constexpr (std::is_same_v<Format, RoundedFloat32> && N == kLanes) {
        return RoundedPairs(LoadFirst<Floats>(from, 4 * available), LoadFirst<Floats>(from + N, 4 * (available - N)));
      } else {
        Vector<uint16_t, N> halves[2] = {
            __builtin_convertvector(Decode<N>(from, available) >> 16, Vector<uint16_t, N>),
            __builtin_convertvector(Decode<N>(from + N, available - N) >> 16, Vector<uint16_t, N>)};
        return Load<Vector<Word, N>>(halves);
      }
    }
  }

  // One word of depth for each of N outer indices, where outer is contiguous.
  template <int N>
  static MAXMOE_INLINE Vector<Word, N> AlongOuter(const Block& block, int64_t outer, int64_t word) {
    int64_t depth = word * kPerWord;
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<Format, RoundedFloat32> && kPairs && N == kLanes) {
      int64_t bytes = 4 * (block.outer - outer);
      auto second = LoadFirst<Floats>(Line(block, depth + 1) + outer, depth + 1 < block.depth ? bytes : 0);
      auto first = LoadFirst<Floats>(Line(block, depth) + outer, bytes);
      auto halves = BitCast<Vector<uint16_t, 32>>(RoundedPairs(first, second));
      return BitCast<Words>(MAXMOE_SHUFFLE(halves, halves, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23,
                                           8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
    }
#endif
    auto first = Decode<N>(Line(block, depth) + outer, block.outer - outer);
    if (!kPairs) return first;
    if (depth + 1 == block.depth) return first >> 16;
    return (first >> 16) | Decode<N>(Line(block, depth + 1) + outer, block.outer - outer);
  }

  // Left panels as [row][kLeftRowStride].
  static void LeftByRows(Block block, Word* panels) {
    int64_t words = CeilDiv(block.depth, kPerWord);
    for (int64_t row = 0; row < CeilDiv(block.outer, kTileRows) * kTileRows; ++row) {
      Word* to = panels + row * kLeftRowStride;
      if (row >= block.outer) {
        std::fill_n(to, words, 0);
        continue;
      }
      Prefetch(block, row + 2, block.depth);
      for (int64_t word = 0; word < words; word += kLanes) {
        Store(to + word, AlongDepth<kLanes>(block, row, word));
      }
    }
  }

  // Left panels as [tile][word][kTileRows]. Each store spills two words, which the next overwrites.
  static void LeftByDepth(Block block, Word* panels) {
    int64_t words = CeilDiv(block.depth, kPerWord);
    for (int64_t word = 0; word < words; ++word) {
      for (int i = 0; i < kPerWord; ++i) Prefetch(block, (word + kLookAhead) * kPerWord + i, block.outer + 15);
      for (int64_t row = 0; row < block.outer; row += kTileRows) {
        Store(panels + row * kLeftRowStride + word * kTileRows, AlongOuter<8>(block, row, word));
      }
    }
  }

  // Right panels as [tile][word][kTileColumns], from a source whose columns are contiguous.
  static void Right(Block block, Word* panels) {
    int64_t words = CeilDiv(block.depth, kPerWord);
    for (int64_t word = 0; word < words; ++word) {
      for (int i = 0; i < kPerWord; ++i) Prefetch(block, (word + kLookAhead) * kPerWord + i, block.outer);
      for (int64_t column = 0; column < block.outer; column += kTileColumns) {
        Word* to = panels + column * RightStride(words) + word * kTileColumns;
        for (int lane = 0; lane < kTileColumns; lane += kLanes) {
          Store(to + lane, AlongOuter<kLanes>(block, column + lane, word));
        }
      }
    }
  }

  // The same panels as Right's, from a source whose depth is contiguous.
  static void RightTransposed(Block block, Word* panels) {
    int64_t words = CeilDiv(block.depth, kPerWord);
    for (int64_t column = 0; column < CeilDiv(block.outer, kTileColumns) * kTileColumns; column += kTransposedSide) {
      Word* to = panels + (column - column % kTileColumns) * RightStride(words) + column % kTileColumns;
#if defined(MAXMOE_HAS_SQUARES)
      Words squares[kBlockDepth / kLanes][kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        for (int64_t word = 0; word < words; word += kLanes) {
          PrefetchAt(Line(block, column + i + kLookAhead / 2) + word * kPerWord, kLanes * kPerWord);
          squares[word / kLanes][i] = column + i < block.outer ? AlongDepth<kLanes>(block, column + i, word) : Words{};
        }
      }
      for (int64_t word = 0; word < words; word += kLanes) {
        TransposeSquare(reinterpret_cast<Word*>(squares[word / kLanes]), to + word * kTileColumns, kTileColumns);
      }
#else
      for (int i = 0; i < 4; ++i) Prefetch(block, column + 4 + i, block.depth);
      for (int64_t word = 0; word < words; word += 4) {
        Vector<Word, 4> square[4] = {};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (column + i < block.outer) square[i] = AlongDepth<4>(block, column + i, word);
        }
        Transpose(square);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) Store(to + (word + i) * kTileColumns, square[i]);
      }
#endif
    }
  }

#if defined(MAXMOE_HAS_AMX)
  // Squares as [outer][word], which suits the left operand, from a source whose depth is contiguous.
  static __attribute__((noinline)) void SquaresByRows(Block block, Word* panels, bool transposes) {
    const int64_t words = CeilDiv(block.depth, kPerWord), stride = SquaresStride(words);
    for (int64_t first = 0; first < CeilDiv(block.outer, 2 * kLanes) * 2 * kLanes; first += kLanes, panels += stride) {
      for (int64_t row = first; row < first + kLanes; ++row) {
        Word* to = panels + (row - first) * kLanes;
        for (int64_t word = 0; word < words; word += kLanes, to += kSquareWords) {
          PrefetchAt(Line(block, row + kLookAhead / 2) + word * kPerWord, kLanes * kPerWord);
          Store(to, row < block.outer ? AlongDepth<kLanes>(block, row, word) : Words{});
        }
      }
      for (Word* at = panels; transposes && at < panels + words * kLanes; at += kSquareWords) TransposeSquare(at, at);
    }
  }

  // Squares as [word][outer], which suits the right operand, from a source whose outer axis is contiguous.
  static __attribute__((noinline)) void SquaresByDepth(Block block, Word* panels, bool transposes) {
    const int64_t words = CeilDiv(block.depth, kPerWord), stride = SquaresStride(words);
    const int64_t count = CeilDiv(block.outer, 2 * kLanes) * 2;
    for (int64_t first = 0; first < words; first += kLanes, panels += kSquareWords) {
      for (int64_t word = first; word < first + kLanes; ++word) {
        Word* to = panels + (word - first) * kLanes;
        for (int64_t outer = 0; outer < count * kLanes; outer += kLanes, to += stride) {
          for (int i = 0; i < kPerWord; ++i) PrefetchAt(Line(block, word * kPerWord + kLookAhead + i) + outer, kLanes);
          Store(to, word < words ? AlongOuter<kLanes>(block, outer, word) : Words{});
        }
      }
      for (Word* at = panels; transposes && at < panels + count * stride; at += stride) TransposeSquare(at, at);
    }
  }

  template <bool kIsLeft, bool kDepthIsContiguous>
  static void Squares(Block block, Word* panels) {
    if (kDepthIsContiguous) SquaresByRows(block, panels, !kIsLeft);
    else SquaresByDepth(block, panels, kIsLeft);
  }
#endif
};

}  // namespace maxmoe
