// One block of a matrix product, on one thread, accumulated in float32.
//
// A block of the right operand is packed to stay in the L2 cache. Six rows of the left operand stay
// in L1 while the register tile sweeps across it.
#pragma once

#include <memory>

#include "pack.h"

namespace maxmoe {

// Half of the L2 cache on most CPUs with each vector width.
constexpr int64_t kRightBlockWords = kLanes == 16 ? 128 * 1024 : 64 * 1024;
constexpr int64_t kTaskRows = 11 * kBlockRows;
constexpr int64_t kTaskColumns = 512;

struct Operand {
  Block block;
  int64_t element_bytes;
  bool depth_is_contiguous;
  Packer pack;
  Streamer stream;

  Operand Slice(int64_t outer, int64_t outer_size, int64_t depth, int64_t depth_size) const {
    Operand part = *this;
    part.block.data += depth_is_contiguous ? outer * block.stride + depth * element_bytes
                                           : depth * block.stride + outer * element_bytes;
    part.block.outer = std::min(outer_size, block.outer - outer);
    part.block.depth = std::min(depth_size, block.depth - depth);
    return part;
  }
};

struct Output {
  char* data;
  int64_t stride;  // In elements.
  bool is_bfloat16;
  bool accumulates = false;  // Adds to what is there. Only for float32.

  int64_t ElementBytes() const { return is_bfloat16 ? 2 : 4; }
  Output At(int64_t row, int64_t column) const {
    return {data + (row * stride + column) * ElementBytes(), stride, is_bfloat16, accumulates};
  }
};

// At most kTaskRows x kTaskColumns of the output, at any depth.
struct Task {
  Operand left, right;
  Output output;
  bool pairs;
  // The whole product is one row against an operand that needs no transposing, as in a sampler's projections.
  bool is_streamed;
};

// A thread's working memory. Its size does not depend on the problem.
struct alignas(64) Scratch {
  Word left[kBlockRows * kLeftRowStride];
  Word right[kRightBlockWords + 8 * kTaskColumns];
  float sums[kTaskRows * kTaskColumns];
};

// How many columns of the right operand fit its cache block at this depth.
inline int64_t ColumnsPerTask(int64_t depth, bool pairs) {
  int64_t words = std::clamp<int64_t>(CeilDiv(depth, pairs ? 2 : 1), 1, kBlockDepth);
  return std::min(kTaskColumns, kRightBlockWords / words / kTileColumns * kTileColumns);
}

// Writes start + left x right to one tile of `to`. `start` is a whole tile, or null for zeros.
template <bool kPairs, int kRowStride, int kDepthStride>
__attribute__((noinline)) void MultiplyTile(const Word* left, const Word* right, int64_t words,
                                            const float* start, Output to, int64_t rows, int64_t columns) {
  Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    __builtin_prefetch(to.At(row, 0).data, 1);
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = start ? Load<Floats>(start + row * kTileColumns + v * kLanes) : Floats{};
    }
  }
#pragma GCC unroll 4
  for (int64_t word = 0; word < words; ++word, left += kDepthStride, right += kTileColumns) {
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      Words broadcast = left[row * kRowStride] + Words{};
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        sums[row][v] = MultiplyAdd<kPairs>(broadcast, Load<Words>(right + v * kLanes), sums[row][v]);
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
      for (int i = 0; i < kTileColumns; ++i) rounded[i] = Bfloat16::Encode(tile[row][i]);
      write(rounded, to.At(row, 0).data);
    } else if (to.accumulates) {
      float* totals = reinterpret_cast<float*>(to.At(row, 0).data);
      for (int64_t i = 0; i < columns; ++i) totals[i] += tile[row][i];
    } else {
      write(tile[row], to.At(row, 0).data);
    }
  }
}

template <bool kPairs>
void Multiply(const Task& task, Scratch& scratch) {
  constexpr int64_t kPerWord = kPairs ? 2 : 1;
  auto multiply_tile = task.left.depth_is_contiguous ? MultiplyTile<kPairs, kLeftRowStride, 1>
                                                     : MultiplyTile<kPairs, 1, kTileRows>;
  int64_t rows = task.left.block.outer, columns = task.right.block.outer, depth = task.left.block.depth;
  for (int64_t done = 0; done < depth; done += kBlockDepth * kPerWord) {
    Block right = task.right.Slice(0, columns, done, kBlockDepth * kPerWord).block;
    task.right.pack(right, scratch.right);
    int64_t words = CeilDiv(right.depth, kPerWord);
    bool is_last = done + right.depth == depth;
    float* sums = scratch.sums;  // Partial sums lie tile after tile, in the order of this sweep.
    for (int64_t row = 0; row < rows; row += kTileRows) {
      if (row % kBlockRows == 0) {
        task.left.pack(task.left.Slice(row, kBlockRows, done, right.depth).block, scratch.left);
      }
      const Word* left = scratch.left + row % kBlockRows * kLeftRowStride;
      for (int64_t column = 0; column < columns; column += kTileColumns, sums += kTileRows * kTileColumns) {
        const Word* panel = scratch.right + column * RightStride(words);
        const float* start = done ? sums : nullptr;
        if (is_last) {
          multiply_tile(left, panel, words, start, task.output.At(row, column),
                        std::min<int64_t>(kTileRows, rows - row), std::min<int64_t>(kTileColumns, columns - column));
        } else {
          multiply_tile(left, panel, words, start, {reinterpret_cast<char*>(sums), kTileColumns, false},
                        kTileRows, kTileColumns);
        }
      }
    }
  }
}

inline void Stream(const Task& task, Scratch& scratch) {
  const float one = 1;
  float *row = reinterpret_cast<float*>(scratch.left), *sums = scratch.sums;
  const int64_t columns = task.right.block.outer;
  std::fill_n(sums, columns + kLanes, 0.0f);
  for (int64_t done = 0; done < task.left.block.depth; done += kBlockDepth) {
    Block left = task.left.Slice(0, 1, done, kBlockDepth).block;
    std::fill_n(row, kBlockDepth, 0.0f);
    task.left.stream({left.data, 0, left.depth, 1}, &one, row);  // Which decodes it.
    task.right.stream(task.right.Slice(0, columns, done, kBlockDepth).block, row, sums);
  }
  if (!task.output.is_bfloat16) std::memcpy(task.output.data, sums, columns * sizeof(float));
  for (int64_t i = 0; task.output.is_bfloat16 && i < columns; ++i)
    Store(task.output.At(0, i).data, Bfloat16::Encode(sums[i]));
}

inline void Run(const Task& task) {
  if (task.left.block.depth == 0) {
    for (int64_t row = 0; row < task.left.block.outer; ++row) {
      std::memset(task.output.At(row, 0).data, 0, task.right.block.outer * task.output.ElementBytes());
    }
    return;
  }
  thread_local std::unique_ptr<Scratch> scratch(new Scratch);
  if (task.is_streamed) Stream(task, *scratch);
  else if (kHasPairs && task.pairs) Multiply<kHasPairs>(task, *scratch);
  else Multiply<false>(task, *scratch);
}

}  // namespace maxmoe
