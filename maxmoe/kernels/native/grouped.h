// Cuts each of the three grouped products into independent tasks.
//
// Every output element belongs to one task, so results do not depend on the number of threads.
#pragma once

#include <vector>

#include "call.h"
#include "gemm.h"

namespace maxmoe {

enum class Product : int32_t {
  kForward,  // [m, k] x [groups, k, n] -> [m, n]
  kDlhs,     // [m, n] x [groups, k, n] -> [m, k]
  kDrhs,     // [m, k] x [m, n] -> [groups, k, n]
};

struct Matrix {
  char* data;
  Type type;
  int64_t rows, columns;
  int64_t stride;  // Elements from one row to the next.

  Matrix Rows(int64_t first, int64_t count) const {
    return {data + first * stride * BytesOf(type), type, count, columns, stride};
  }
};

template <class Format, bool kPairs>
Operand Describe(Matrix matrix, bool is_left, bool depth_is_columns) {
  using Pack = Packers<Format, kPairs>;
  int64_t bytes = sizeof(typename Format::Stored), stride = matrix.stride * bytes;
  Packer pack;
  if constexpr (kHasAmx && kPairs) {
    pack = depth_is_columns ? (is_left ? Pack::template Squares<true, true> : Pack::template Squares<false, true>)
                            : (is_left ? Pack::template Squares<true, false> : Pack::template Squares<false, false>);
  } else {
    pack = depth_is_columns ? (is_left ? Pack::LeftByRows : Pack::RightTransposed)
                            : (is_left ? Pack::LeftByDepth : Pack::Right);
  }
  Block block{matrix.data, stride, matrix.rows, matrix.columns};
  if (!depth_is_columns) std::swap(block.outer, block.depth);
  return {block, bytes, depth_is_columns, pack};
}

// Each format's packers lengthen the first launch, so only those that can be met are compiled.
inline Operand Describe(Matrix matrix, bool is_left, bool depth_is_columns, bool pairs) {
  switch (matrix.type) {
    case Type::kRoundedFloat32: return Describe<RoundedFloat32, kHasPairs>(matrix, is_left, depth_is_columns);
    case Type::kFloat8E4M3: return Describe<Float8E4M3, kHasPairs>(matrix, is_left, depth_is_columns);
    case Type::kFloat8E5M2: return Describe<Float8E5M2, kHasPairs>(matrix, is_left, depth_is_columns);
    case Type::kInt8: return Describe<Int8, kHasPairs>(matrix, is_left, depth_is_columns);
    case Type::kBfloat16:
      return (pairs ? Describe<Bfloat16, kHasPairs> : Describe<Bfloat16, false>)(matrix, is_left, depth_is_columns);
    default: return Describe<Float32, false>(matrix, is_left, depth_is_columns);
  }
}

// Float32 is multiplied only with itself and with bfloat16.
inline bool CanMultiply(Type first, Type second) {
  auto suits_float32 = [](Type type) { return type == Type::kFloat32 || type == Type::kBfloat16; };
  if (first == Type::kInt32 || second == Type::kInt32) return false;
  return (first != Type::kFloat32 || suits_float32(second)) && (second != Type::kFloat32 || suits_float32(first));
}

// Calls take(task) for each block of one matrix product, in at least `fewest` blocks if it has the rows for them.
template <class Take>
void CutIntoTasks(Matrix left_matrix, bool left_depth_is_columns, Matrix right_matrix, bool right_depth_is_columns,
                  Matrix result, bool accumulates, int64_t fewest, Take take) {
  if (result.rows == 0 || result.columns == 0) return;
  // bfloat16 holds every 8-bit value exactly.
  bool pairs = kHasPairs && left_matrix.type != Type::kFloat32 && right_matrix.type != Type::kFloat32;
  Operand left = Describe(left_matrix, true, left_depth_is_columns, pairs);
  Operand right = Describe(right_matrix, false, right_depth_is_columns, pairs);
  Output output{result.data, result.stride, result.type == Type::kBfloat16, accumulates};
  int64_t depth = left.block.depth;

  // Equal parts, since each part packs the right operand again however few rows it has.
  int64_t column_parts = CeilDiv(result.columns, ColumnsPerTask(depth, pairs));
  bool is_amx = kHasAmx && pairs;
  int64_t most_rows = !is_amx ? kTaskRows : depth > 2 * kAmxBlockWords ? kAmxTaskRows : kAmxShallowTaskRows;
  int64_t tile_rows = is_amx ? 2 * kSquareSide : kTileRows;
  int64_t row_parts = std::max(CeilDiv(result.rows, most_rows),
                               std::min(CeilDiv(fewest, column_parts), CeilDiv(result.rows, 2 * kBlockRows)));
  int64_t row_step = CeilDiv(result.rows, row_parts * tile_rows) * tile_rows;
  int64_t column_step = CeilDiv(result.columns, column_parts * kTileColumns) * kTileColumns;
  for (int64_t row = 0; row < result.rows; row += row_step) {
    for (int64_t column = 0; column < result.columns; column += column_step) {
      take(Task{left.Slice(row, row_step, 0, depth), right.Slice(column, column_step, 0, depth),
                output.At(row, column), pairs});
    }
  }
}

inline __attribute__((noinline)) void MultiplyNow(Matrix left, bool left_depth_is_columns, Matrix right,
                                                  bool right_depth_is_columns, Matrix result, bool accumulates) {
  CutIntoTasks(left, left_depth_is_columns, right, right_depth_is_columns, result, accumulates, 1,
               [](const Task& task) { Run(task); });
}

// An array of three axes is passed as its first matrix. The sizes must be non-negative, and sum to
// no more than the rows of `first`.
inline std::vector<Task> Plan(Product product, Matrix first, Matrix second, Matrix result, const int32_t* sizes,
                              int64_t groups, int64_t threads) {
  std::vector<Task> tasks;
  const int64_t result_rows = result.rows * (product == Product::kDrhs ? groups : 1);
  // Spare tasks even out the threads' work, but with AMX they cost more in packing than that gains.
  const int64_t fewest = CeilDiv(kHasAmx ? threads : 2 * threads, std::max<int64_t>(groups, 1));
  auto take = [&](Task task) {
    task.output.bypasses_cache = result_rows * result.columns * BytesOf(result.type) >= kLargeBytes;
    tasks.push_back(task);
  };
  auto add = [&](Matrix left, Matrix right, Matrix output) {
    CutIntoTasks(left, product != Product::kDrhs, right, product == Product::kDlhs, output, false, fewest, take);
  };
  int64_t start = 0;
  for (int64_t group = 0; group < groups; start += sizes[group++]) {
    Matrix rows = first.Rows(start, sizes[group]);
    if (product == Product::kDrhs) {
      add(rows, second.Rows(start, sizes[group]), result.Rows(group * result.rows, result.rows));
    } else {
      add(rows, second.Rows(group * second.rows, second.rows), result.Rows(start, sizes[group]));
    }
  }
  if (product != Product::kDrhs) {
    // Rows past the last group are a product of no depth: zeros, whatever their inputs hold.
    Matrix rest = first.Rows(start, first.rows - start);
    rest.columns = 0;
    add(rest, second, result.Rows(start, rest.rows));
  }
  return tasks;
}

}  // namespace maxmoe
