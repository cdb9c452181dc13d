// The sampler's experts: rows times packed matrices of [outputs, inputs], read once and never widened in memory.
//
// Decoding has few rows for each expert, so the time goes to reading weights. 32 of them are decoded into registers at
// a time, and multiplied with up to four rows.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "pack.h"

namespace maxmoe {

enum class Element : int32_t { kFloat32, kBfloat16, kE4M3, kE2M1, kInt4 };
enum class Scale : int32_t { kNone, kFloat32, kE8M0, kE4M3, kOffset };

constexpr int kRun = 32, kRowsAtOnce = 4;
constexpr int64_t kPackedTaskColumns = 64;
using Eight = Vector<float, 8>;

template <class Format>
struct PlainRun {
  static constexpr int kBytes = kRun * sizeof(typename Format::Stored);
  static constexpr float kUnit = 1;  // What a decoded value must be multiplied by.
  static constexpr int SourceOf(int place) { return place; }
  static MAXMOE_INLINE void Decode(const uint8_t* from, Eight (&to)[4]) {
    auto stored = reinterpret_cast<const typename Format::Stored*>(from);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = BitCast<Eight>(Format::template Decode<8>(stored + 8 * i));
  }
};

#if defined(__F16C__)
// Shifted into half precision, which the CPU widens by itself, subnormals and all.
struct E4M3Run : PlainRun<Float8E4M3> {
  static constexpr float kUnit = 256;
  static MAXMOE_INLINE void Decode(const uint8_t* from, Eight (&to)[4]) {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      __m256i halves =
          _mm256_slli_epi16(_mm256_cvtepi8_epi16(Load<__m128i>(from + 16 * i)), 7) & _mm256_set1_epi16(0xbf80);
      to[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      to[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
  }
};
#else
using E4M3Run = PlainRun<Float8E4M3>;
#endif

// The 16 values of each 4-bit format, as bfloat16.
constexpr uint16_t kE2M1Values[16] = {0x0000, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0,
                                      0x8000, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0};
constexpr uint16_t kInt4Values[16] = {0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0,
                                      0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};

template <const uint16_t* kValues>
struct FourBitRun {
  static constexpr int kBytes = kRun / 2;
  static constexpr float kUnit = 1;
#if defined(__AVX2__)
  // Two table lookups give each value's two bytes. They come out with each 16 transposed as 4 x 4, and so the rows
  // are put in that order instead.
  static constexpr int SourceOf(int place) { return place / 16 * 16 + place % 4 * 4 + place % 16 / 4; }
  static constexpr std::array<uint8_t, 32> Table(int shift) {
    std::array<uint8_t, 32> bytes{};
    for (int i = 0; i < 32; ++i) bytes[i] = kValues[i % 16] >> shift;
    return bytes;
  }
  static constexpr std::array<uint8_t, 32> kLow = Table(0), kHigh = Table(8);
  static MAXMOE_INLINE void Decode(const uint8_t* from, Eight (&to)[4]) {
    __m256i twice = _mm256_broadcastsi128_si256(Load<__m128i>(from));
    __m256i codes = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8(Load<__m256i>(&kLow), codes),
            high = _mm256_shuffle_epi8(Load<__m256i>(&kHigh), codes);
    auto first = BitCast<Vector<Word, 8>>(_mm256_unpacklo_epi8(low, high));
    auto second = BitCast<Vector<Word, 8>>(_mm256_unpackhi_epi8(low, high));
    to[0] = BitCast<Eight>(first << 16), to[1] = BitCast<Eight>(first & 0xffff0000u);
    to[2] = BitCast<Eight>(second << 16), to[3] = BitCast<Eight>(second & 0xffff0000u);
  }
#else
  static constexpr int SourceOf(int place) { return place; }
  static constexpr std::array<uint64_t, 256> Table() {
    std::array<uint64_t, 256> pairs{};
    for (int i = 0; i < 256; ++i) pairs[i] = uint64_t{kValues[i & 15]} << 16 | uint64_t{kValues[i >> 4]} << 48;
    return pairs;
  }
  static constexpr std::array<uint64_t, 256> kPairs = Table();
  static MAXMOE_INLINE void Decode(const uint8_t* from, Eight (&to)[4]) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, from += 4) {
      to[i] = BitCast<Eight>(Vector<uint64_t, 4>{kPairs[from[0]], kPairs[from[1]], kPairs[from[2]], kPairs[from[3]]});
    }
  }
#endif
};

struct Swiglu {
  float alpha, limit, offset;

  float operator()(float gate, float up) const {
    if (limit > 0) gate = std::min(gate, limit), up = std::clamp(up, -limit, limit);
    return gate / (1 + std::exp(-alpha * gate)) * (up + offset);
  }
};

struct PackedProduct {
  const float* rows;
  const uint8_t *values, *scales;
  const float *matrix_scales, *biases;  // Either may be null.
  float* results;
  int64_t depth, outputs, row_bytes, scale_rows, scale_row_bytes;
  Element element;
  Scale scale;
  int32_t block, block_rows;  // RunPacked lists the blocks that each element has.
  bool is_gated;              // The outputs are gate and then up, and the result is their activation.
  Swiglu swiglu;

  int64_t Columns() const { return is_gated ? outputs / 2 : outputs; }

  // One output's block scales.
  void DecodeScales(int64_t group, int64_t output, float* __restrict to) const {
    const uint8_t* from = scales + (group * scale_rows + (output >> __builtin_ctz(block_rows))) * scale_row_bytes;
    int64_t count = scale_row_bytes;
    if (scale == Scale::kFloat32) std::memcpy(to, from, count);
    for (int64_t i = 0; scale == Scale::kE8M0 && i < count; ++i) to[i] = BitCast<float>(Word{from[i]} << 23);
    for (int64_t i = 0; scale == Scale::kOffset && i < count; ++i) {
      to[2 * i] = BitCast<float>((121u + (from[i] & 15)) << 23);
      to[2 * i + 1] = BitCast<float>((121u + (from[i] >> 4)) << 23);
    }
    for (int64_t i = 0; scale == Scale::kE4M3 && i < count; i += 8) {
      Store(to + i, Packers<Float8E4M3, false>::Decode<8>(from + i, count - i));
    }
  }
};

struct PackedTask {
  int64_t group, first_row, rows, first_column;
};

// One output for kRows rows, which lie run after run in `ordered`. kBlock is 0 where there are no scales.
template <class Run, int kRows, int kBlock>
void Dot(const uint8_t* weights, int64_t bytes, const float* scales, const float* ordered, float* to) {
  constexpr int kChains = kRows <= 2 ? 4 : 2;  // Independent sums for each row, to keep the FMA units busy.
  Eight sums[kRows][kChains] = {};
  auto add_run = [&](const uint8_t* from, uint64_t first) __attribute__((always_inline)) {
    Eight decoded[4];
    Run::Decode(from, decoded);
    const float* x = ordered + first * kRows;
    if constexpr (kRows == 1 && kBlock >= kRun) {  // Scaling the run's sum takes one product instead of four.
      Eight sum = decoded[0] * Load<Eight>(x);
#pragma GCC unroll 3
      for (int i = 1; i < 4; ++i) sum += decoded[i] * Load<Eight>(x + 8 * i);
      sums[0][0] += sum * scales[first / kBlock];
      return;
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBlock > 0) decoded[i] *= scales[(first + i / 2 * 16) / kBlock];
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) sums[row][i % kChains] += decoded[i] * Load<Eight>(x + row * kRun + 8 * i);
    }
  };
  int64_t first = 0;
  for (; bytes >= Run::kBytes; bytes -= Run::kBytes, weights += Run::kBytes, first += kRun) {
    __builtin_prefetch(weights + 2048);
    add_run(weights, first);
  }
  if (bytes) {
    uint8_t padded[Run::kBytes] = {};
    std::memcpy(padded, weights, bytes);
    add_run(padded, first);
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    Eight x = sums[row][0] + sums[row][1];
    if (kChains == 4) x += sums[row][kChains - 2] + sums[row][kChains - 1];
    to[row] = (((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]))) * Run::kUnit;
  }
}

template <class Run, int kBlock>
void RunPacked(const PackedProduct& product, const PackedTask& task) {
  constexpr decltype(&Dot<Run, 1, kBlock>) kDots[] = {Dot<Run, 1, kBlock>, Dot<Run, 2, kBlock>,
                                                         Dot<Run, 3, kBlock>, Dot<Run, 4, kBlock>};
  const int64_t depth = product.depth, padded_depth = CeilDiv(depth, kRun) * kRun, columns = product.Columns();
  const int64_t count = std::min(kPackedTaskColumns, columns - task.first_column);
  const float matrix_scale = product.matrix_scales ? product.matrix_scales[task.group] : 1;
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines(padded_depth * kRowsAtOnce / 16);
  std::vector<float> scales(padded_depth / 16 + 8);
  float* ordered = reinterpret_cast<float*>(lines.data());
  for (int64_t row = task.first_row; row < task.first_row + task.rows; row += kRowsAtOnce) {
    const int rows = std::min<int64_t>(kRowsAtOnce, task.first_row + task.rows - row);
    for (int64_t first = 0; first < padded_depth; first += kRun) {
      for (int r = 0; r < rows; ++r) {
        float run[kRun] = {};
        std::copy_n(product.rows + (row + r) * depth + first, std::min<int64_t>(kRun, depth - first), run);
#pragma GCC unroll 32
        for (int i = 0; i < kRun; ++i) ordered[first * rows + r * kRun + i] = run[Run::SourceOf(i)];
      }
    }
    float sums[2][kPackedTaskColumns][kRowsAtOnce];
    for (int half = 0; half <= product.is_gated; ++half) {
      for (int64_t column = 0; column < count; ++column) {
        const int64_t output = half * columns + task.first_column + column,
                      place = task.group * product.outputs + output;
        if (kBlock) product.DecodeScales(task.group, output, scales.data());
        float* own = sums[half][column];
        kDots[rows - 1](product.values + place * product.row_bytes, product.row_bytes, scales.data(), ordered, own);
        for (int r = 0; r < rows; ++r) own[r] = own[r] * matrix_scale + (product.biases ? product.biases[place] : 0);
      }
    }
    for (int r = 0; r < rows; ++r) {
      float* to = product.results + (row + r) * columns + task.first_column;
      for (int64_t i = 0; i < count; ++i)
        to[i] = product.is_gated ? product.swiglu(sums[0][i][r], sums[1][i][r]) : sums[0][i][r];
    }
  }
}

inline void RunPacked(const PackedProduct& product, const PackedTask& task) {
  switch (product.element) {
    case Element::kFloat32: return RunPacked<PlainRun<Float32>, 0>(product, task);
    case Element::kBfloat16: return RunPacked<PlainRun<Bfloat16>, 0>(product, task);
    case Element::kInt4: return RunPacked<FourBitRun<kInt4Values>, 128>(product, task);
    case Element::kE2M1:
      if (product.block == 16) return RunPacked<FourBitRun<kE2M1Values>, 16>(product, task);
      return RunPacked<FourBitRun<kE2M1Values>, 32>(product, task);
    case Element::kE4M3:
      if (product.scale == Scale::kNone) return RunPacked<E4M3Run, 0>(product, task);
      return product.block == 32 ? RunPacked<E4M3Run, 32>(product, task) : RunPacked<E4M3Run, 128>(product, task);
  }
}

}  // namespace maxmoe
