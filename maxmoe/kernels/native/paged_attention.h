// Attention over the engine's paged cache, which it reads in place.
//
// Each token's sums are taken in an order that follows from its position alone. So its result has the same bits
// whether it is part of a prompt or was just generated, and whichever other tokens share the step.
#pragma once

#include "packed_product.h"

namespace maxmoe {

constexpr int kMostHeadsAtOnce = 4;

// One new token: its text's page numbers, and the positions that it sees.
struct PagedQuery {
  const int32_t* pages;
  int64_t first, count;
};

struct PagedAttention {
  const float* queries;  // [tokens, heads, key size]
  const void* pool;      // [pages, key heads, page size, width]. An entry starts with its key, and holds its value.
  const float* sinks;    // [heads], or null.
  float* results;        // [tokens, heads, value size]
  int64_t heads, key_heads, page_size, width, key_size, value_start, value_size;
  float soft_cap;

  // Turns one head's scores into weights, and gives their sum. There is room for whole vectors.
  float Weigh(float* scores, int64_t count, int64_t head) const {
    for (int64_t i = 0; soft_cap && i < count; ++i) scores[i] = soft_cap * std::tanh(scores[i] / soft_cap);
    std::fill(scores + count, scores + RoundUp(count, kLanes), -kInfinity);
    Floats peaks = Floats{} - kInfinity, sums{};
    for (int64_t i = 0; i < count; i += kLanes) peaks = Max(peaks, Load<Floats>(scores + i));
    const float peak = std::max(Largest(peaks), sinks ? sinks[head] : -kInfinity);
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats weights = Exp(Load<Floats>(scores + i) - peak);
      Store(scores + i, weights), sums += weights;
    }
    return Total(sums) + (sinks ? std::exp(sinks[head] - peak) : 0);
  }
};

// A vector of floats from `from` on, with zeros after the first `count`.
template <class Format>
MAXMOE_INLINE Floats FirstFloats(const typename Format::Stored* from, int64_t count) {
  if (count >= kLanes) return BitCast<Floats>(Format::template Decode<kLanes>(from));
  typename Format::Stored padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return BitCast<Floats>(Format::template Decode<kLanes>(padded));
}

// kHeads query heads that share their keys and values, so that those are read once.
template <class Format, int kHeads>
void AttendToPages(const PagedAttention& attention, const PagedQuery& query, int64_t token, int64_t first_head) {
  using Stored = typename Format::Stored;
  constexpr int kKeysAtOnce = 32, kKeysAhead = 8, kVectors = kHeads == 4 ? 2 : 4;
  const int64_t key_size = attention.key_size, value_size = attention.value_size, page_size = attention.page_size;
  const int64_t count = query.count, key_head = first_head / (attention.heads / attention.key_heads);

  thread_local std::vector<const Stored*> kept_entries;
  kept_entries.resize(count + kKeysAhead);
  const Stored** entries = kept_entries.data();
  for (int64_t key = 0, page = query.first / page_size, place = query.first % page_size; key < count;
       ++page, place = 0) {
    const int64_t start = (int64_t{query.pages[page]} * attention.key_heads + key_head) * page_size;
    for (; place < page_size && key < count; ++place, ++key)
      entries[key] = static_cast<const Stored*>(attention.pool) + (start + place) * attention.width;
  }
  std::fill_n(entries + count, kKeysAhead, entries[0]);

  const int64_t score_stride = RoundUp(count, kLanes), query_stride = RoundUp(key_size, kLanes);
  const int64_t sum_stride = RoundUp(value_size, kVectors * kLanes), place = token * attention.heads + first_head;
  thread_local std::vector<float> scratch;
  scratch.assign(kHeads * (score_stride + query_stride + sum_stride), 0);
  float *scores = scratch.data(), *queries = scores + kHeads * score_stride, *sums = queries + kHeads * query_stride;
  for (int head = 0; head < kHeads; ++head)
    std::copy_n(attention.queries + (place + head) * key_size, key_size, queries + head * query_stride);

  for (int64_t key = 0; key < count; ++key) {
    for (int64_t i = 0; i < attention.width; i += 64 / sizeof(Stored))
      __builtin_prefetch(entries[key + kKeysAhead] + i);
    Floats products[kHeads] = {};
    for (int64_t i = 0; i < key_size; i += kLanes) {
      Floats part = FirstFloats<Format>(entries[key] + i, key_size - i);
      for (int head = 0; head < kHeads; ++head)
        products[head] += part * Load<Floats>(queries + head * query_stride + i);
    }
    for (int head = 0; head < kHeads; ++head) scores[head * score_stride + key] = Total(products[head]);
  }
  float totals[kHeads];
  for (int head = 0; head < kHeads; ++head)
    totals[head] = attention.Weigh(scores + head * score_stride, count, first_head + head);

  auto add_values = [&](int64_t block, int64_t first, auto is_whole) {
    Floats added[kVectors][kHeads] = {};
    for (int64_t key = block; key < std::min<int64_t>(block + kKeysAtOnce, count); ++key) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int64_t i = first + v * kLanes, left = is_whole ? kLanes : std::max<int64_t>(value_size - i, 0);
        Floats part = FirstFloats<Format>(entries[key] + attention.value_start + i, left);
        for (int head = 0; head < kHeads; ++head) added[v][head] += part * scores[head * score_stride + key];
      }
    }
    for (int i = 0; i < kVectors * kHeads; ++i) {
      float* sum = sums + i % kHeads * sum_stride + first + i / kHeads * kLanes;
      Store(sum, Load<Floats>(sum) + added[i / kHeads][i % kHeads]);
    }
  };
  for (int64_t block = 0; block < count; block += kKeysAtOnce) {
    for (int64_t first = 0; first < value_size; first += kVectors * kLanes) {
      if (first + kVectors * kLanes <= value_size) add_values(block, first, std::true_type{});
      else add_values(block, first, std::false_type{});
    }
  }
  for (int head = 0; head < kHeads; ++head) {
    float* to = attention.results + (place + head) * value_size;
    for (int64_t i = 0; i < value_size; ++i) to[i] = sums[head * sum_stride + i] / totals[head];
  }
}

template <class Format>
auto AttendToPagesFor(int heads) {
  return heads == 4 ? AttendToPages<Format, 4> : heads == 2 ? AttendToPages<Format, 2> : AttendToPages<Format, 1>;
}

}  // namespace maxmoe
