// bfloat16 rows times an MXFP4 matrix in 8-bit integers, which take half of the operations that floats would.
//
// Twice an E2M1 value is a whole number. Each 32 inputs are scaled to whole numbers of 22 bits, and split into three
// bytes. What that rounds away is about what float32 would lose in adding their products.
#pragma once

#include <immintrin.h>

#include "packed_product.h"

// No build is made for these alone, so the CPU is asked for them as the program runs.
#define MAXMOE_BYTE_PRODUCTS __attribute__((target("avx512vnni,avx512vbmi,avx512vbmi2")))

namespace maxmoe {

inline bool SuitsIntegers(const PackedProduct& product) {
  return product.has_bfloat16_rows && product.IsMxfp4() && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
}

// One side of a product of bytes is unsigned, so the doubled weights are raised by 12.
constexpr int kRaise = 12;
constexpr uint8_t kRaisedE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The inputs that meet one cache line of weights.
struct alignas(64) LineOfInputs {
  static constexpr int kRuns = 4;
  int8_t digits[3][2][64];  // The highest first, each for the even inputs and then the odd ones.
  // Raising the weights adds an excess to each lane's sum. Its opposite enters with the digits, a part with each.
  Words start, second_byte, last_byte;
  float units[16];  // What a 1 in that sum stands for.

  MAXMOE_BYTE_PRODUCTS MAXMOE_INLINE __m512i Times(__m512i even, __m512i odd) const {
    __m512i sum = BitCast<__m512i>(start);
#pragma GCC unroll 3
    for (int digit = 0; digit < 3; ++digit) {
      if (digit) sum = _mm512_shldi_epi32(sum, BitCast<__m512i>(digit == 1 ? second_byte : last_byte), 8);
      sum = _mm512_dpbusd_epi32(sum, even, Load<__m512i>(digits[digit][0]));
      sum = _mm512_dpbusd_epi32(sum, odd, Load<__m512i>(digits[digit][1]));
    }
    return sum;
  }

  MAXMOE_BYTE_PRODUCTS void CancelExcess() {
    start = second_byte = last_byte = Words{};
    const Words opposite = -BitCast<Words>(Times(_mm512_set1_epi8(kRaise), _mm512_set1_epi8(kRaise)));
    start = opposite >> 16, second_byte = opposite << 16, last_byte = opposite << 24;
  }

  void SetRun(int run, Words pairs) {
    const Words even_and_odd[] = {pairs << 16, pairs & 0xffff0000u};
    const Words sizes[] = {even_and_odd[0] & 0x7fffffffu, even_and_odd[1] & 0x7fffffffu};
    const Word largest = _mm512_reduce_max_epu32(BitCast<__m512i>(sizes[0] > sizes[1] ? sizes[0] : sizes[1]));
    const Word exponent = std::max(largest >> 23, 23u);
    std::fill_n(units + 4 * run, 4, exponent == 255 ? NAN : BitCast<float>((exponent - 22) << 23));
    for (int half = 0; half < 2; ++half) {
      Floats scaled = BitCast<Floats>(even_and_odd[half]) * BitCast<float>((275 - exponent) << 23);
      // With the carries added, the two lower bytes count from -128 too.
      Words whole = (BitCast<Words>(_mm512_cvtps_epi32(scaled)) + 0x8080) ^ 0x8080;
      for (int digit = 0; digit < 3; ++digit)
        Store(digits[digit][half] + 16 * run, _mm512_cvtepi32_epi8(BitCast<__m512i>(whole >> (16 - 8 * digit))));
    }
  }
};

inline int64_t LinesOf(const PackedProduct& product) { return RoundUp(product.row_bytes, 64) / 64; }

inline int64_t IntegerPanelBytes(const PackedProduct& product, int64_t rows) {
  return rows * LinesOf(product) * sizeof(LineOfInputs);
}

MAXMOE_BYTE_PRODUCTS inline void LayOutAsIntegers(const PackedProduct& product, int64_t first_row, int64_t rows,
                                                  char* panel) {
  auto* line = reinterpret_cast<LineOfInputs*>(panel);
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    for (int64_t input = 0; input < product.depth; ++line) {
      for (int run = 0; run < LineOfInputs::kRuns; ++run, input += kRun) {
        const uint16_t* from = static_cast<const uint16_t*>(product.rows) + row * product.depth + input;
        line->SetRun(run, input < product.depth ? Load<Words>(from) : Words{});
      }
      line->CancelExcess();
    }
  }
}

constexpr int kIntegerOutputs = 8;

// One row's sums for up to kIntegerOutputs outputs, which lie `stretch` apart, as do their places in `to`.
MAXMOE_BYTE_PRODUCTS inline void IntegerDots(const PackedProduct& product, const uint8_t* values, const uint8_t* scales,
                                             int64_t stretch, int outputs, const LineOfInputs* lines, float* to) {
  const __m512i table = _mm512_broadcast_i32x4(Load<__m128i>(kRaisedE2M1));
  // Four lanes share a run, whose scale is one of the four bytes of a word. These shifts make it a float's exponent.
  const __m512i turns = _mm512_setr_epi32(23, 23, 23, 23, 15, 15, 15, 15, 7, 7, 7, 7, 31, 31, 31, 31);
  const int64_t stride = stretch * product.row_bytes, scale_stride = stretch * product.scale_row_bytes;
  Floats sums[kIntegerOutputs] = {};
  auto add_line = [&](int runs, int outputs) MAXMOE_BYTE_PRODUCTS __attribute__((always_inline)) {
    const LineOfInputs& line = *lines++;
    const uint8_t *from = values, *own_scales = scales;
#pragma GCC unroll 8
    for (int output = 0; output < kIntegerOutputs; ++output, from += stride, own_scales += scale_stride) {
      if (output >= outputs) break;
      // Without this, GCC keeps each output's addresses, and runs out of registers.
      asm("" : "+r"(from), "+r"(own_scales));
      __builtin_prefetch(from + kBytesAhead);
      const bool is_whole = runs == LineOfInputs::kRuns;
      __m512i codes = is_whole ? Load<__m512i>(from) : _mm512_maskz_loadu_epi32((1 << 4 * runs) - 1, from);
      __m512i bytes = is_whole ? _mm512_set1_epi32(Load<int32_t>(own_scales))
                               : _mm512_broadcastd_epi32(_mm_maskz_loadu_epi8((1 << runs) - 1, own_scales));
      __m512i sum = line.Times(_mm512_permutexvar_epi8(codes, table),
                               _mm512_permutexvar_epi8(_mm512_srli_epi16(codes, 4), table));
      Floats scale = BitCast<Floats>(BitCast<Words>(_mm512_rolv_epi32(bytes, turns)) & 0x7f800000u);
      sums[output] += _mm512_cvtepi32_ps(sum) * (scale * Load<Floats>(line.units));
    }
    values += 64, scales += LineOfInputs::kRuns;
  };
  for (int output = 0; output < outputs; ++output) __builtin_prefetch(scales + output * scale_stride + 128);
  int64_t runs = product.depth / kRun;
  for (; runs >= LineOfInputs::kRuns && outputs == kIntegerOutputs; runs -= LineOfInputs::kRuns)
    add_line(LineOfInputs::kRuns, kIntegerOutputs);
  for (; runs > 0; runs -= LineOfInputs::kRuns) add_line(std::min<int64_t>(runs, LineOfInputs::kRuns), outputs);
#pragma GCC unroll 8
  for (int output = 0; output < kIntegerOutputs; ++output) to[output * stretch] = _mm512_reduce_add_ps(sums[output]);
}

inline void RunOnIntegers(const PackedProduct& product, const PackedTask& task) {
  const int64_t count = product.ColumnsOf(task), stretch = task.stretch * kStreams / kIntegerOutputs;
  for (int64_t row = 0; row < task.rows; ++row) {
    const LineOfInputs* lines = reinterpret_cast<const LineOfInputs*>(task.panel) + row * LinesOf(product);
    float sums[2][kStreams * kLongestStretch];
    for (int half = 0; half <= product.is_gated; ++half) {
      const int64_t first = half * product.Columns() + task.first_column;
      for (int64_t column = 0; column < stretch; ++column) {
        IntegerDots(product, product.ValuesOf(task.group, first + column), product.ScalesOf(task.group, first + column),
                    stretch, RoundUp(count - column, stretch) / stretch, lines, sums[half] + column);
      }
    }
    product.Finish(task, task.first_row + row, sums[0], sums[1]);
  }
}

constexpr PackedKernel kOnIntegers{IntegerPanelBytes, LayOutAsIntegers, RunOnIntegers};

}  // namespace maxmoe
