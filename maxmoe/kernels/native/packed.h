// Rows times packed matrices on the vector unit. Weights are decoded into registers, and never widened in memory.
#pragma once

#include <array>
#include <functional>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "packed_product.h"

namespace maxmoe {

#if defined(__AVX512F__)
constexpr int kPartSize = 16;
#else
constexpr int kPartSize = 8;
#endif
constexpr int kParts = kRun / kPartSize, kRowsAtOnce = 4;
using Part = Vector<float, kPartSize>;

template <class Format>
struct PlainRun {
  static constexpr int kBytes = kRun * sizeof(typename Format::Stored);
  static constexpr float kUnit = 1;  // What a decoded value must be multiplied by.
  static constexpr int SourceOf(int place) { return place; }
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
    auto stored = reinterpret_cast<const typename Format::Stored*>(from);
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) to[i] = BitCast<Part>(Format::template Decode<kPartSize>(stored + kPartSize * i));
  }
};

// A word holds two values, and one operation frees either. So the even ones come out first, and then the odd ones.
struct Bfloat16Run : PlainRun<Bfloat16> {
  static constexpr int SourceOf(int place) {
    return place / (2 * kPartSize) * 2 * kPartSize + place % kPartSize * 2 + place / kPartSize % 2;
  }
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
#pragma GCC unroll 2
    for (int i = 0; i < kParts; i += 2) {
      auto pairs = Load<Vector<Word, kPartSize>>(from + 2 * kPartSize * i);
      to[i] = BitCast<Part>(pairs << 16), to[i + 1] = BitCast<Part>(pairs & 0xffff0000u);
    }
  }
};

#if defined(__F16C__)
// Shifted into half precision, which the CPU widens by itself, subnormals and all.
struct E4M3Run : PlainRun<Float8E4M3> {
  static constexpr float kUnit = 256;
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      __m256i halves =
          _mm256_slli_epi16(_mm256_cvtepi8_epi16(Load<__m128i>(from + 16 * i)), 7) & _mm256_set1_epi16(0xbf80);
#if defined(__AVX512F__)
      to[i] = _mm512_cvtph_ps(halves);
#else
      to[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      to[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
#endif
    }
  }
};
#else
using E4M3Run = PlainRun<Float8E4M3>;
#endif

template <const uint16_t* kValues>
struct FourBitRun {
  static constexpr int kBytes = kRun / 2;
  static constexpr float kUnit = 1;
#if defined(__AVX512F__)
  // Each lane shifts one of 16 codes to the bottom of its word, where it picks from a register of all the values.
  static constexpr int SourceOf(int place) { return place / 16 * 16 + place % 2 * 8 + place % 16 / 2; }
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
    const __m512i shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
    const Part values = BitCast<Part>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(Load<__m256i>(kValues)), 16));
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i)
      to[i] = _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(Load<int64_t>(from + 8 * i)), shifts), values);
  }
#elif defined(__AVX2__)
  // Two table lookups give each value's two bytes. They come out with each 16 transposed as 4 x 4, and so the rows
  // are put in that order instead.
  static constexpr int SourceOf(int place) { return place / 16 * 16 + place % 4 * 4 + place % 16 / 4; }
  static constexpr std::array<uint8_t, 32> Table(int shift) {
    std::array<uint8_t, 32> bytes{};
    for (int i = 0; i < 32; ++i) bytes[i] = kValues[i % 16] >> shift;
    return bytes;
  }
  static constexpr std::array<uint8_t, 32> kLow = Table(0), kHigh = Table(8);
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
    __m256i twice = _mm256_broadcastsi128_si256(Load<__m128i>(from));
    __m256i codes = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8(Load<__m256i>(&kLow), codes),
            high = _mm256_shuffle_epi8(Load<__m256i>(&kHigh), codes);
    auto first = BitCast<Vector<Word, 8>>(_mm256_unpacklo_epi8(low, high));
    auto second = BitCast<Vector<Word, 8>>(_mm256_unpackhi_epi8(low, high));
    to[0] = BitCast<Part>(first << 16), to[1] = BitCast<Part>(first & 0xffff0000u);
    to[2] = BitCast<Part>(second << 16), to[3] = BitCast<Part>(second & 0xffff0000u);
  }
#else
  static constexpr int SourceOf(int place) { return place; }
  static constexpr std::array<uint64_t, 256> Table() {
    std::array<uint64_t, 256> pairs{};
    for (int i = 0; i < 256; ++i) pairs[i] = uint64_t{kValues[i & 15]} << 16 | uint64_t{kValues[i >> 4]} << 48;
    return pairs;
  }
  static constexpr std::array<uint64_t, 256> kPairs = Table();
  static MAXMOE_INLINE void Decode(const uint8_t* from, Part (&to)[kParts]) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, from += 4) {
      to[i] = BitCast<Part>(Vector<uint64_t, 4>{kPairs[from[0]], kPairs[from[1]], kPairs[from[2]], kPairs[from[3]]});
    }
  }
#endif
};

// One output's block scales. `to` has room for 8 more.
inline void DecodeScales(const PackedProduct& product, const uint8_t* from, float* __restrict to) {
  const int64_t count = product.scale_row_bytes;
  const Scale scale = product.scale;
  if (scale == Scale::kFloat32) std::memcpy(to, from, count);
  for (int64_t i = 0; scale == Scale::kE8M0 && i < count; ++i) to[i] = BitCast<float>(Word{from[i]} << 23);
  for (int64_t i = 0; scale == Scale::kOffset && i < count; ++i) {
    to[2 * i] = BitCast<float>((121u + (from[i] & 15)) << 23);
    to[2 * i + 1] = BitCast<float>((121u + (from[i] >> 4)) << 23);
  }
  for (int64_t i = 0; scale == Scale::kE4M3 && i < count; i += 8) {
    uint8_t padded[8] = {};
    if (i + 8 > count) std::memcpy(padded, from + i, count - i);
    Store(to + i, Float8E4M3::Decode<8>(i + 8 > count ? padded : from + i));
  }
}

// The outputs that are taken at once, which is as many as leave their sums in registers.
constexpr int OutputsAtOnce(int rows) { return kPartSize == 16 ? (rows == 1 ? 8 : 4) : (rows <= 2 ? 4 : 2); }

// Several outputs for kRows rows, which lie run after run in `panel`. kBlock is 0 where there are no scales.
// Each sum is taken in the same order for any kRows, so a row's bits do not depend on the other rows.
template <class Run, int kRows, int kBlock>
void Dots(const uint8_t* weights, int64_t stride, int64_t runs, const float* scales, int64_t scale_stride,
          const float* panel, float (*to)[kRowsAtOnce]) {
  constexpr int kOutputs = OutputsAtOnce(kRows);
  Part sums[kOutputs][kRows] = {};
  for (uint64_t run = 0; run < runs; ++run, weights += Run::kBytes, panel += kRun * kRows) {
    const uint8_t* from = weights;
    const float* own_scales = scales + run * kRun / std::max(kBlock, 1) * (kBlock > 0);
#pragma GCC unroll 8
    for (int output = 0; output < kOutputs; ++output, from += stride, own_scales += scale_stride) {
      // Without this, GCC keeps each output's addresses, and runs out of registers.
      asm("" : "+r"(from), "+r"(own_scales));
      Part decoded[kParts];
      __builtin_prefetch(from + kBytesAhead);
      Run::Decode(from, decoded);
      if constexpr (kBlock >= kRun) {  // Scaling the run's sum takes one product.
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          Part sum = decoded[0] * Load<Part>(panel + row * kRun);
#pragma GCC unroll 3
          for (int i = 1; i < kParts; ++i) sum += decoded[i] * Load<Part>(panel + row * kRun + kPartSize * i);
          sums[output][row] += sum * own_scales[0];
        }
        continue;
      }
#pragma GCC unroll 4
      for (int i = 0; i < kParts; ++i) {
        if constexpr (kBlock > 0) decoded[i] *= own_scales[i * kPartSize / kBlock];
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row)
          sums[output][row] += decoded[i] * Load<Part>(panel + row * kRun + kPartSize * i);
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kOutputs * kRows; ++i)
    to[i / kRows][i % kRows] = Fold<kPartSize>(sums[i / kRows][i % kRows], std::plus<>()) * Run::kUnit;
}

using DotsFunction = decltype(&Dots<Bfloat16Run, 1, 0>);

// What RunOnVectors needs to know of a format. It is no template, since each copy would lengthen a first run's compile.
struct VectorFormat {
  int64_t run_bytes;
  std::array<uint8_t, kRun> sources;  // The input that each place of a decoded run belongs to.
  DotsFunction dots[kRowsAtOnce];     // By the number of rows.

  template <class Run, int kBlock>
  static const VectorFormat& Of() {
    static constexpr VectorFormat kFormat = [] {
      VectorFormat format{
          Run::kBytes, {}, {Dots<Run, 1, kBlock>, Dots<Run, 2, kBlock>, Dots<Run, 3, kBlock>, Dots<Run, 4, kBlock>}};
      for (int place = 0; place < kRun; ++place) format.sources[place] = Run::SourceOf(place);
      return format;
    }();
    return kFormat;
  }

  static const VectorFormat& Of(const PackedProduct& product) {
    switch (product.element) {
      case Element::kFloat32: return Of<PlainRun<Float32>, 0>();
      case Element::kBfloat16: return Of<Bfloat16Run, 0>();
      case Element::kInt4: return Of<FourBitRun<kInt4Values>, 128>();
      case Element::kE2M1:
        return product.block == 16 ? Of<FourBitRun<kE2M1Values>, 16>() : Of<FourBitRun<kE2M1Values>, 32>();
      default:
        if (product.scale == Scale::kNone) return Of<E4M3Run, 0>();
        return product.block == 32 ? Of<E4M3Run, 32>() : Of<E4M3Run, 128>();
    }
  }
};

inline int64_t VectorPanelBytes(const PackedProduct& product, int64_t rows) {
  return rows * RoundUp(product.depth, kRun) * sizeof(float);
}

// Each kRowsAtOnce rows lie run after run, as floats in the order in which the weights are decoded.
inline void LayOutForVectors(const PackedProduct& product, int64_t first_row, int64_t rows, char* panel) {
  const auto sources = VectorFormat::Of(product).sources;
  const int64_t depth = product.depth, padded_depth = RoundUp(depth, kRun);
  std::vector<Word> wide(padded_depth);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t start = (first_row + row) * depth, first_of_few = row / kRowsAtOnce * kRowsAtOnce;
    if (product.has_bfloat16_rows) {
      for (int64_t i = 0; i < depth; ++i) wide[i] = Word{static_cast<const uint16_t*>(product.rows)[start + i]} << 16;
    } else {
      std::copy_n(static_cast<const Word*>(product.rows) + start, depth, wide.data());
    }
    Word* to = reinterpret_cast<Word*>(panel) + first_of_few * padded_depth + row % kRowsAtOnce * kRun;
    const int64_t few = std::min<int64_t>(kRowsAtOnce, rows - first_of_few);
    for (int64_t first = 0; first < padded_depth; first += kRun, to += few * kRun)
      for (int place = 0; place < kRun; ++place) to[place] = wide[first + sources[place]];
  }
}

inline void RunOnVectors(const PackedProduct& product, const PackedTask& task) {
  const VectorFormat& format = VectorFormat::Of(product);
  const int64_t runs = RoundUp(product.depth, kRun) / kRun, padded_bytes = runs * format.run_bytes;
  const int64_t count = product.ColumnsOf(task);
  const int64_t scale_stride = product.scale == Scale::kNone ? 0 : 2 * runs + 8;
  // Weights that end within a run, or before the last stream, are copied to where zeros follow them.
  const bool is_ragged = padded_bytes > product.row_bytes || count < kStreams;
  std::vector<uint8_t> padded(is_ragged ? OutputsAtOnce(1) * padded_bytes : 0);
  std::vector<float> scales(OutputsAtOnce(1) * scale_stride);
  for (int64_t row = 0; row < task.rows; row += kRowsAtOnce) {
    const int rows = std::min<int64_t>(kRowsAtOnce, task.rows - row), at_once = OutputsAtOnce(rows);
    const int64_t stretch = task.stretch * kStreams / at_once;
    const float* panel = reinterpret_cast<const float*>(task.panel) + row * runs * kRun;
    float sums[2][kRowsAtOnce][kStreams * kLongestStretch], found[OutputsAtOnce(1)][kRowsAtOnce];
    for (int half = 0; half <= product.is_gated; ++half) {
      const int64_t first = half * product.Columns() + task.first_column;
      for (int64_t column = 0; column < stretch; ++column) {
        for (int i = 0; i < at_once && column + i * stretch < count; ++i) {
          const int64_t output = first + column + i * stretch;
          if (scale_stride) DecodeScales(product, product.ScalesOf(task.group, output), &scales[i * scale_stride]);
          if (is_ragged)
            std::memcpy(&padded[i * padded_bytes], product.ValuesOf(task.group, output), product.row_bytes);
        }
        format.dots[rows - 1](is_ragged ? padded.data() : product.ValuesOf(task.group, first + column),
                              is_ragged ? padded_bytes : stretch * product.row_bytes, runs, scales.data(), scale_stride,
                              panel, found);
        for (int i = 0; i < at_once; ++i)
          for (int r = 0; r < rows; ++r) sums[half][r][column + i * stretch] = found[i][r];
      }
    }
    for (int r = 0; r < rows; ++r) product.Finish(task, task.first_row + row + r, sums[0][r], sums[1][r]);
  }
}

constexpr PackedKernel kOnVectors{VectorPanelBytes, LayOutForVectors, RunOnVectors};

}  // namespace maxmoe
