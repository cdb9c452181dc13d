// A product of rows with packed matrices of [outputs, inputs], and how it is cut into tasks.
//
// Decoding has few rows for each matrix, so the time goes to reading weights. A core reads faster from several places
// at once than from one, since it prefetches each. So a task's outputs are cut into kStreams stretches, and a kernel
// takes one output from each at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "arithmetic.h"
#include "formats.h"

namespace maxmoe {

enum class Element : int32_t { kFloat32, kBfloat16, kE4M3, kE2M1, kInt4 };
enum class Scale : int32_t { kNone, kFloat32, kE8M0, kE4M3, kOffset };

constexpr int kRun = 32;  // The inputs that are decoded at a time.
constexpr int kStreams = 16, kLongestStretch = 32;
constexpr int64_t kFewestTaskBytes = 32 << 10, kMostTaskBytes = 256 << 10;

// The 16 values of each 4-bit format, as bfloat16.
constexpr uint16_t kE2M1Values[16] = {0x0000, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0,
                                      0x8000, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0};
constexpr uint16_t kInt4Values[16] = {0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0,
                                      0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};

constexpr int kBytesAhead = 512;  // From a prefetch to its use, within a stream.

constexpr int64_t RoundUp(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

struct alignas(64) CacheLine {
  CacheLine() {}  // A vector of them is not filled with zeros.
  char bytes[64];
};

// The constants of kernels/ops/activation.py.
struct Gating {
  float limit, alpha, offset, cubic;

  MAXMOE_INLINE Floats operator()(Floats gate, Floats up) const {
    if (limit > 0) {
      Floats top = Floats{} + limit;
      gate = gate > top ? top : gate, up = up > top ? top : up < -top ? -top : up;
    }
    return gate * Sigmoid(gate * (alpha + cubic * gate * gate)) * (up + offset);
  }
};

// Stream s has the `stretch` columns from first_column + s x stretch on.
struct PackedTask {
  int64_t group, first_row, rows, first_column, stretch;
  const char* panel;  // The group's rows, as the kernel has laid them out.
};

struct PackedProduct {
  const void* rows;
  bool has_bfloat16_rows;  // Otherwise they are float32.
  const uint8_t *values, *scales;
  const float *matrix_scales, *biases;  // Either may be null.
  float* results;
  int64_t depth, outputs, row_bytes, scale_rows, scale_row_bytes;
  Element element;
  Scale scale;
  int32_t block, block_rows;
  bool is_gated;  // The outputs are gate and then up, and the result is their activation.
  Gating gating;

  int64_t Columns() const { return is_gated ? outputs / 2 : outputs; }

  int64_t ColumnsOf(const PackedTask& task) const {
    return std::min(kStreams * task.stretch, Columns() - task.first_column);
  }

  bool IsMxfp4() const { return element == Element::kE2M1 && scale == Scale::kE8M0 && depth % kRun == 0; }

  const uint8_t* ValuesOf(int64_t group, int64_t output) const {
    return values + (group * outputs + output) * row_bytes;
  }

  const uint8_t* ScalesOf(int64_t group, int64_t output) const {
    return scales + (group * scale_rows + (output >> __builtin_ctz(block_rows))) * scale_row_bytes;
  }

  // Tasks shrink with the outputs that are left, of this group and the later ones, so that the threads end together.
  // The last task of a group may reach past the last column, but only with a stretch of 1.
  void AddTasks(PackedTask task, int64_t later_groups, int64_t threads, std::vector<PackedTask>& tasks) const {
    for (task.first_column = 0; task.first_column < Columns(); task.first_column += kStreams * task.stretch) {
      const int64_t left = Columns() - task.first_column, share = (left + later_groups * Columns()) / (2 * threads);
      const int64_t bytes = std::clamp(share * row_bytes, kFewestTaskBytes, kMostTaskBytes);
      task.stretch = std::clamp<int64_t>(std::min(left, bytes / row_bytes) / kStreams, 1, kLongestStretch);
      tasks.push_back(task);
    }
  }

  // Turns one row's sums for a task's columns into results. Each array has room for whole vectors.
  void Finish(const PackedTask& task, int64_t row, float* sums, float* up_sums) const {
    const int64_t count = ColumnsOf(task);
    for (int half = 0; half <= is_gated; ++half) {
      float* own = half ? up_sums : sums;
      const int64_t first = task.group * outputs + half * Columns() + task.first_column;
      for (int64_t i = 0; matrix_scales && i < count; ++i) own[i] *= matrix_scales[task.group];
      for (int64_t i = 0; biases && i < count; ++i) own[i] += biases[first + i];
    }
    for (int64_t i = 0; is_gated && i < count; i += kLanes)
      Store(sums + i, gating(Load<Floats>(sums + i), Load<Floats>(up_sums + i)));
    std::copy_n(sums, count, results + row * Columns() + task.first_column);
  }
};

// One way to multiply. Each group's rows are laid out once, and then its tasks run.
struct PackedKernel {
  int64_t (*panel_bytes)(const PackedProduct&, int64_t rows);
  void (*lay_out)(const PackedProduct&, int64_t first_row, int64_t rows, char* panel);
  void (*run)(const PackedProduct&, const PackedTask&);
};

}  // namespace maxmoe
