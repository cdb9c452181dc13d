// bfloat16 rows times an MXFP4 matrix in 16-bit integers, of which AVX2 multiplies twice as many at once as of floats.
//
// Twice an E2M1 value is a whole number. Each 32 inputs are scaled to whole numbers of 15 bits and a sign. So an input
// is exact unless it is below 1/128 of the largest, and is then off by at most 2^-15 of that largest.
#pragma once

#include <immintrin.h>

#include <functional>

#include "packed_product.h"

namespace maxmoe {

constexpr int kShortInputs = 2 * kRun, kShortRows = 4;

inline bool SuitsShorts(const PackedProduct& product) {
  return product.has_bfloat16_rows && product.IsMxfp4() && product.depth % kShortInputs == 0;
}

// The two runs of one row that meet a register of weights.
struct alignas(32) ShortInputs {
  int16_t values[4][16];  // A 16-bit word holds four weights, and each of these meets one of them.
  float units[8];         // What a 1 in each lane's sum stands for.

  void SetRun(int run, const uint16_t* inputs) {
    uint16_t largest = 0;
    for (int i = 0; i < kRun; ++i) largest = std::max<uint16_t>(largest, inputs[i] & 0x7fff);
    const Word exponent = std::max(largest >> 7, 24);
    // The weights are doubled, and stand in the upper byte of a word, which makes 9 more places.
    const float unit = exponent == 255 ? NAN : largest ? BitCast<float>((exponent - 14 - 9) << 23) : 0;
    std::fill_n(units + 4 * run, 4, unit);
    int32_t whole[kRun];
    for (int i = 0; i < kRun; i += 8) {
      auto scaled = BitCast<__m256>(Widen<8>(inputs + i) << 16) * BitCast<float>((268 - exponent) << 23);
      Store(whole + i, _mm256_cvtps_epi32(scaled));
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRun; ++i) values[i % 4][8 * run + i / 4] = whole[i];
  }
};

inline int64_t ShortPanelBytes(const PackedProduct& product, int64_t rows) {
  return rows * product.depth / kShortInputs * sizeof(ShortInputs);
}

// Each kShortRows rows take turns, in the order in which they are read.
inline void LayOutAsShorts(const PackedProduct& product, int64_t first_row, int64_t rows, char* panel) {
  auto* to = reinterpret_cast<ShortInputs*>(panel);
  const auto* inputs = static_cast<const uint16_t*>(product.rows) + first_row * product.depth;
  for (int64_t first = 0; first < rows; first += kShortRows) {
    for (int64_t input = 0; input < product.depth; input += kShortInputs) {
      for (int64_t row = first; row < std::min(rows, first + kShortRows); ++row, ++to) {
        for (int run = 0; run < 2; ++run) to->SetRun(run, inputs + row * product.depth + input + run * kRun);
      }
    }
  }
}

using ShortSums = float[kShortRows][kStreams * kLongestStretch];

// Sums kRows rows for kOutputs outputs, which lie `stretch` apart from `column` on. A row's bits depend on neither.
template <int kRows, int kOutputs>
MAXMOE_INLINE void ShortDots(const PackedProduct& product, const uint8_t* values, const uint8_t* scales,
                             int64_t column, int64_t stretch, const ShortInputs* inputs, ShortSums& to) {
  const __m256i doubled = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  const __m256i low_codes = _mm256_set1_epi8(15), upper_bytes = _mm256_set1_epi16(-256);
  // This puts a run's scale in the top byte of its four lanes, one place above a float's exponent.
  const __m256i to_top = _mm256_setr_epi32(0xffffff, 0xffffff, 0xffffff, 0xffffff, 0x1ffffff, 0x1ffffff, 0x1ffffff,
                                           0x1ffffff);
  const int64_t stride = stretch * product.row_bytes, scale_stride = stretch * product.scale_row_bytes;
  values += column * product.row_bytes, scales += column * product.scale_row_bytes;
  __m256 sums[kOutputs][kRows] = {};
  for (int64_t left = product.depth; left; left -= kShortInputs, values += 32, scales += 2, inputs += kRows) {
#pragma GCC unroll 4
    for (int output = 0; output < kOutputs; ++output) {
      __builtin_prefetch(values + output * stride + kBytesAhead);
      const auto codes = Load<__m256i>(values + output * stride);
      const __m256i even = _mm256_shuffle_epi8(doubled, codes & low_codes);
      const __m256i odd = _mm256_shuffle_epi8(doubled, _mm256_srli_epi16(codes, 4) & low_codes);
      const __m256i weights[] = {_mm256_slli_epi16(even, 8), _mm256_slli_epi16(odd, 8), even & upper_bytes,
                                 odd & upper_bytes};
      const __m256i both_scales = _mm256_set1_epi16(Load<int16_t>(scales + output * scale_stride));
      const auto scale = BitCast<__m256>(_mm256_srli_epi32(_mm256_shuffle_epi8(both_scales, to_top), 1));
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        auto times = [&](int i) { return _mm256_madd_epi16(weights[i], Load<__m256i>(inputs[row].values[i])); };
        const auto sum = _mm256_add_epi32(_mm256_add_epi32(times(0), times(1)), _mm256_add_epi32(times(2), times(3)));
        sums[output][row] =
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), scale * Load<__m256>(inputs[row].units), sums[output][row]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kOutputs * kRows; ++i) {
    const auto lanes = BitCast<Vector<float, 8>>(sums[i / kRows][i % kRows]);
    to[i % kRows][column + i / kRows * stretch] = Fold<8>(lanes, std::plus<>());
  }
}

// Few rows wait for memory, so they read several outputs at once.
template <int kRows, int kOutputs>
void ShortColumns(const PackedProduct& product, const uint8_t* values, const uint8_t* scales, int64_t count,
                  const ShortInputs* inputs, ShortSums& to) {
  const int64_t stretch = count / kOutputs;
  for (int64_t column = 0; column < stretch; ++column)
    ShortDots<kRows, kOutputs>(product, values, scales, column, stretch, inputs, to);
  for (int64_t column = stretch * kOutputs; kOutputs > 1 && column < count; ++column)
    ShortDots<kRows, 1>(product, values, scales, column, 0, inputs, to);
}

inline void RunOnShorts(const PackedProduct& product, const PackedTask& task) {
  constexpr decltype(&ShortColumns<1, 1>) kByRows[] = {ShortColumns<1, 4>, ShortColumns<2, 2>, ShortColumns<3, 1>,
                                                       ShortColumns<4, 1>};
  for (int64_t row = 0; row < task.rows; row += kShortRows) {
    const int rows = std::min<int64_t>(kShortRows, task.rows - row);
    const auto* inputs = reinterpret_cast<const ShortInputs*>(task.panel + ShortPanelBytes(product, row));
    ShortSums sums[2];
    for (int half = 0; half <= product.is_gated; ++half) {
      const int64_t first = half * product.Columns() + task.first_column;
      kByRows[rows - 1](product, product.ValuesOf(task.group, first), product.ScalesOf(task.group, first),
                        product.ColumnsOf(task), inputs, sums[half]);
    }
    for (int r = 0; r < rows; ++r) product.Finish(task, task.first_row + row + r, sums[0][r], sums[1][r]);
  }
}

constexpr PackedKernel kOnShorts{ShortPanelBytes, LayOutAsShorts, RunOnShorts};

}  // namespace maxmoe
