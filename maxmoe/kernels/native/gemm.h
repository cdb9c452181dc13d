// One block of a matrix product, on one thread, accumulated in float32.
//
// A block of the right operand is packed to stay in the L2 cache. Six rows of the left operand stay
// in L1 while the register tile sweeps across it.
#pragma once

#include <memory>

#include "amx.h"
#include "tile.h"

namespace maxmoe {

// Half of the L2 cache on most CPUs with each vector width.
constexpr int64_t kRightBlockWords = kLanes == 16 ? 128 * 1024 : 64 * 1024;
constexpr int64_t kTaskRows = 11 * kBlockRows;
constexpr int64_t kTaskColumns = 512;

// AMX is so fast that packing takes as long as multiplying, so tasks that keep no partial sums have more rows.
constexpr int64_t kAmxBlockWords = 256, kAmxTaskRows = 512, kAmxShallowTaskRows = 1024;
// Rows of the left operand packed at a time where they are its contiguous axis, so that each read is a long one.
constexpr int64_t kAmxBlockRows = 256;

// At most kTaskRows x kTaskColumns of the output, at any depth.
struct Task {
  Operand left, right;
  Output output;
  bool pairs;
};

// A thread's working memory. Its size does not depend on the problem.
struct alignas(64) Scratch {
  Word left[kHasAmx ? kAmxBlockRows * (kAmxBlockWords + 1) : kBlockRows * kLeftRowStride];
  Word right[kRightBlockWords + kLanes * kTaskColumns];
  float sums[kTaskRows * kTaskColumns];
};

// How many columns of the right operand fit its cache block at this depth.
inline int64_t ColumnsPerTask(int64_t depth, bool pairs) {
  if (kHasAmx && pairs) return kTaskColumns;
  int64_t words = std::clamp<int64_t>(CeilDiv(depth, pairs ? 2 : 1), 1, kBlockDepth);
  return std::min(kTaskColumns, kRightBlockWords / words / kTileColumns * kTileColumns);
}

template <bool kPairs>
void Multiply(const Task& task, const Task* next, Scratch& scratch) {
  constexpr int64_t kPerWord = kPairs ? 2 : 1, kDepth = kBlockDepth * kPerWord;
  auto multiply_tile = task.left.depth_is_contiguous ? MultiplyTile<kPairs, kLeftRowStride, 1>
                                                     : MultiplyTile<kPairs, 1, kTileRows>;
  int64_t rows = task.left.block.outer, columns = task.right.block.outer, depth = task.left.block.depth;
  for (int64_t done = 0; done < depth; done += kDepth) {
    Block right = task.right.Slice(0, columns, done, kDepth).block;
    task.right.pack(right, scratch.right);
    int64_t words = CeilDiv(right.depth, kPerWord);
    bool is_last = done + right.depth == depth;
    float* sums = scratch.sums;  // Partial sums lie tile after tile, in the order of this sweep.
    const Task* then = is_last ? next : &task;  // Whose blocks come after this sweep.
    int64_t then_done = is_last ? 0 : done + kDepth;
    int64_t turns = CeilDiv(columns, kTileColumns) * CeilDiv(words, kWordsInATurn);  // For each row of tiles.
    ReadAhead ahead[2];  // Of the left operand and the right.
    for (int64_t row = 0; row < rows; row += kTileRows) {
      if (row % kBlockRows == 0) {
        task.left.pack(task.left.Slice(row, kBlockRows, done, right.depth).block, scratch.left);
        int64_t block_turns = turns * CeilDiv(std::min<int64_t>(rows - row, kBlockRows), kTileRows);
        if (row + kBlockRows < rows) {
          ahead[0] = {task.left.Slice(row + kBlockRows, kBlockRows, done, kDepth), block_turns};
        } else if (then) {
          ahead[0] = {then->left.Slice(0, kBlockRows, then_done, kDepth), block_turns};
        }
        // The next right block comes during the last two left ones. Any sooner, and it would be evicted again.
        if (then && row == std::max<int64_t>(CeilDiv(rows, kBlockRows) - 2, 0) * kBlockRows) {
          ahead[1] = {then->right.Slice(0, kTaskColumns, then_done, kDepth), turns * CeilDiv(rows - row, kTileRows)};
        }
      }
      const Word* left = scratch.left + row % kBlockRows * kLeftRowStride;
      for (int64_t column = 0; column < columns; column += kTileColumns, sums += kTileRows * kTileColumns) {
        const Word* panel = scratch.right + column * RightStride(words);
        const float* start = done ? sums : nullptr;
        if (is_last) {
          multiply_tile(left, panel, words, start, task.output.At(row, column),
                        std::min<int64_t>(kTileRows, rows - row), std::min<int64_t>(kTileColumns, columns - column),
                        ahead);
        } else {
          multiply_tile(left, panel, words, start, {reinterpret_cast<char*>(sums), kTileColumns, false},
                        kTileRows, kTileColumns, ahead);
        }
      }
    }
  }
}

#if defined(MAXMOE_HAS_AMX)
inline void MultiplyPairs(const Task& task, const Task* next, Scratch& scratch) {
  constexpr int64_t kDepth = 2 * kAmxBlockWords;
  const int64_t rows = task.left.block.outer, columns = task.right.block.outer, depth = task.left.block.depth;
  const int64_t block_rows = task.left.depth_is_contiguous ? kAmxSide : kAmxBlockRows;
  MatrixUnit unit;
  Finished finished;
  for (int64_t done = 0; done < depth; done += kDepth) {
    Block right = task.right.Slice(0, columns, done, kDepth).block;
    task.right.pack(right, scratch.right);
    const int64_t words = CeilDiv(right.depth, 2), panel = SquaresStride(words);
    const bool is_last = done + right.depth == depth;
    auto* sums = reinterpret_cast<AmxSums*>(scratch.sums);  // Partial sums lie tile after tile.
    const Task* then = is_last ? next : &task;              // Whose blocks come after this sweep.
    const int64_t then_done = is_last ? 0 : done + kDepth;
    ReadAhead ahead[2];  // Of the left operand and the right.
    if (then) ahead[1] = then->right.Slice(0, kTaskColumns, then_done, kDepth);
    for (int64_t row = 0; row < rows; row += kAmxSide) {
      if (row % block_rows == 0) {
        task.left.pack(task.left.Slice(row, block_rows, done, kDepth).block, scratch.left);
        if (row + block_rows < rows) ahead[0] = task.left.Slice(row + block_rows, block_rows, done, kDepth);
        else if (then) ahead[0] = then->left.Slice(0, block_rows, then_done, kDepth);
      }
      const Word* left = scratch.left + row % block_rows / kSquareSide * panel;
      for (int64_t column = 0; column < columns; column += kAmxSide, ++sums) {
        MultiplyPanels(left, scratch.right + column / kSquareSide * panel, words, rows - row <= kSquareSide,
                       done ? sums : nullptr, is_last ? finished.sums : *sums, finished, ahead);
        if (!is_last) continue;
        finished.to = task.output.At(row, column);
        finished.row = 0, finished.rows = std::min<int64_t>(kAmxSide, rows - row), finished.columns = columns - column;
      }
    }
  }
  finished.Write(kAmxSide);
  FinishStores();
}
#else
inline void MultiplyPairs(const Task& task, const Task* next, Scratch& scratch) {
  Multiply<kHasPairs>(task, next, scratch);
}
#endif

// `next` is the task that this thread will probably run after it.
inline void Run(const Task& task, const Task* next = nullptr) {
  if (task.left.block.depth == 0) {
    for (int64_t row = 0; row < task.left.block.outer; ++row) {
      std::memset(task.output.At(row, 0).data, 0, task.right.block.outer * task.output.ElementBytes());
    }
    return;
  }
  thread_local std::unique_ptr<Scratch> scratch(new Scratch);
  if (kHasPairs && task.pairs) MultiplyPairs(task, next, *scratch);
  else Multiply<false>(task, next, *scratch);
}

}  // namespace maxmoe
