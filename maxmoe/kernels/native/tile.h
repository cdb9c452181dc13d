// The innermost loop: one tile of the output, held in registers.
#pragma once

#include "pack.h"

namespace maxmoe {

// More fetches at once would fill the queue of cache misses, and stall the tile.
constexpr int64_t kWordsInATurn = 64, kMostFetchesInATurn = 12;

struct Operand {
  Block block;
  int64_t element_bytes;
  bool depth_is_contiguous;
  Packer pack;

  Operand Slice(int64_t outer, int64_t outer_size, int64_t depth, int64_t depth_size) const {
    Operand part = *this;
    part.block.data += depth_is_contiguous ? outer * block.stride + depth * element_bytes
                                           : depth * block.stride + outer * element_bytes;
    part.block.outer = std::min(outer_size, block.outer - outer);
    part.block.depth = std::min(depth_size, block.depth - depth);
    return part;
  }
};

// Fetches the block that will be packed next, a few cache lines at a time, while the tiles keep the FMA units busy.
class ReadAhead {
 public:
  ReadAhead() = default;
  ReadAhead(const Operand& operand, int64_t turns = 1) : line_(operand.block.data), stride_(operand.block.stride) {
    const Block& block = operand.block;
    lines_ = operand.depth_is_contiguous ? block.outer : block.depth;
    bytes_ = (operand.depth_is_contiguous ? block.depth : block.outer) * operand.element_bytes;
    per_turn_ = std::min(CeilDiv(lines_ * CeilDiv(bytes_, 64), turns), kMostFetchesInATurn);
  }

  MAXMOE_INLINE bool IsDone() const { return lines_ <= 0; }
  MAXMOE_INLINE void Turn() { Fetch(per_turn_); }

  MAXMOE_INLINE void Fetch(int64_t count) {
    for (; count > 0 && lines_ > 0; --count) {
      __builtin_prefetch(line_ + byte_, 0, 2);
      if ((byte_ += 64) >= bytes_) byte_ = 0, line_ += stride_, --lines_;
    }
  }

 private:
  const char* line_ = nullptr;
  int64_t stride_ = 0, lines_ = 0, bytes_ = 0, byte_ = 0, per_turn_ = 0;
};

struct Output {
  char* data;
  int64_t stride;  // In elements.
  bool is_bfloat16;
  bool accumulates = false;  // Adds to what is there. Only for float32.
  bool bypasses_cache = false;  // It is too large to stay there.

  int64_t ElementBytes() const { return is_bfloat16 ? 2 : 4; }
  Output At(int64_t row, int64_t column) const {
    return {data + (row * stride + column) * ElementBytes(), stride, is_bfloat16, accumulates, bypasses_cache};
  }
};

// Writes start + left x right to one tile of `to`. `start` is a whole tile, or null for zeros.
template <bool kPairs, int kRowStride, int kDepthStride>
__attribute__((noinline)) void MultiplyTile(const Word* left, const Word* right, int64_t words,
                                            const float* start, const Output& to, int64_t rows,
                                            int64_t columns, ReadAhead (&ahead)[2]) {
  Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    for (int i = 0; i < kTileColumns; i += 16) __builtin_prefetch(to.At(row, i).data, 1);
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = start ? Load<Floats>(start + row * kTileColumns + v * kLanes) : Floats{};
    }
  }
  for (; words > 0; words -= kWordsInATurn) {
    for (ReadAhead& operand : ahead) operand.Turn();
#pragma GCC unroll 4
    for (int64_t word = std::min(words, kWordsInATurn); word > 0; --word, left += kDepthStride, right += kTileColumns) {
      // With AVX-512 the right panel comes from the L2 cache faster than the CPU fetches it unasked.
      for (int i = 0; kLanes == 16 && i < kTileColumns; i += 16) __builtin_prefetch(right + 8 * kTileColumns + i);
#pragma GCC unroll 6
      for (int row = 0; row < kTileRows; ++row) {
        Words broadcast = left[row * kRowStride] + Words{};
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          sums[row][v] = MultiplyAdd<kPairs>(broadcast, Load<Words>(right + v * kLanes), sums[row][v]);
        }
      }
    }
  }
  float tile[kTileRows][kTileColumns];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) Store(&tile[row][v * kLanes], sums[row][v]);
  }
  auto write = [&](const auto* row, char* destination) {
    // A constant size becomes vector moves, and a variable one a call.
    if (columns == kTileColumns) std::memcpy(destination, row, sizeof(*row) * kTileColumns);
    else std::memcpy(destination, row, sizeof(*row) * columns);
  };
  for (int64_t row = 0; row < rows; ++row) {
    if (to.is_bfloat16) {
      Bfloat16::Stored rounded[kTileColumns];
      for (int i = 0; i < kTileColumns; i += kLanes) Bfloat16::Encode(Load<Floats>(tile[row] + i), rounded + i);
      write(rounded, to.At(row, 0).data);
    } else if (to.accumulates) {
      float* totals = reinterpret_cast<float*>(to.At(row, 0).data);
      for (int64_t i = 0; i < columns; ++i) totals[i] += tile[row][i];
    } else {
      write(tile[row], to.At(row, 0).data);
    }
  }
}

}  // namespace maxmoe
