// Sparse attention and its indexer, a token at a time. kernels/sparse/interface.py says what each computes.
//
// A token's entries are gathered a tile at a time, as float32. Its heads lie along the lanes of the vectors and the
// entries' elements are broadcast, so no entry is transposed or packed.

#include <algorithm>
#include <numeric>

#include "arithmetic.h"
#include "call.h"

namespace maxmoe {
namespace {

constexpr int64_t kRowUnit = 24;  // A product writes whole multiples of this many rows at most.
constexpr int64_t kPlaces = 2 * kRowUnit;
constexpr int64_t kTokensOfATask = 16;
constexpr float kNoScore = -1e30f;

constexpr int64_t RoundUp(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// One table, and the lists of its entries that the tokens see.
struct Keys {
  Keys(const Array* arrays, const float* settings)
      : entries(arrays[0]), heads(entries.shape[1]), rows(entries.shape[2]), width(entries.shape[3]),
        pages(arrays[1].As<int32_t>()), bases(arrays[2].As<int32_t>()), counts(arrays[3].As<int32_t>()),
        listed(arrays[4].Size() ? arrays[4].As<int32_t>() : nullptr), most(arrays[4].shape[1]), rate(settings[0]),
        page_tokens((uint32_t(settings[1]) << 16) + uint32_t(settings[2])) {}

  // The first element of the entry at one place of a token's list.
  int64_t Offset(int64_t token, int64_t head, int64_t place) const {
    const uint32_t end = bases[token] + ((listed ? listed[token * most + place] : place) + 1) * rate - 1;
    const uint32_t within = end % page_tokens;
    return ((pages[end / page_tokens] * heads + head) * rows + (rate > 1 ? within / rate : within)) * width;
  }

  void Read(int64_t offset, float* __restrict to) const {
    if (entries.type != Type::kBfloat16) return void(std::memcpy(to, entries.As<float>() + offset, 4 * width));
    const uint16_t* from = entries.As<uint16_t>() + offset;
    for (int64_t i = 0, count = width; i < count; ++i) to[i] = BitCast<float>(uint32_t{from[i]} << 16);
  }

  Array entries;
  int64_t heads, rows, width;
  const int32_t *pages, *bases, *counts, *listed;
  int64_t most;
  uint32_t rate, page_tokens;
};

// The tables are the last operands, after `others`.
std::vector<Keys> Tables(const Call& call, int others) {
  std::vector<Keys> tables;
  for (int i = 0; i < call.settings[1]; ++i) tables.emplace_back(call.operands + others + 5 * i, call.settings + 2 + 3 * i);
  return tables;
}

int64_t Entries(const std::vector<Keys>& tables, int64_t tokens) {
  int64_t total = 0;
  for (const Keys& keys : tables) total = std::accumulate(keys.counts, keys.counts + tokens, total);
  return total;
}

// A matrix whose rows are whole vectors. It starts as zeros, and has room for what a product writes past its end.
struct Sheet {
  Sheet(int64_t rows, int64_t columns)
      : stride(RoundUp(columns, kLanes)), values(RoundUp(rows, kRowUnit) * stride + kRowUnit) {}

  float* operator[](int64_t row) { return values.data() + row * stride; }
  void Clear() { std::fill(values.begin(), values.end(), 0.0f); }
  void CopyRows(const float* from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(from + row * columns, columns, (*this)[row]);
  }
  void CopyTransposed(const float* from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) (*this)[column][row] = from[row * columns + column];
    }
  }
  void WriteTransposed(float* to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) to[row * columns + column] = (*this)[column][row];
    }
  }

  const int64_t stride;
  std::vector<float> values;
};

// The operand of a product whose elements are broadcast.
struct Broadcast {
  const float* data;
  int64_t rows, depth, row_stride, depth_stride;
};

template <int kRows, int kVectors>
MAXMOE_INLINE void MultiplyColumns(const Broadcast& left, const float* right, int64_t right_stride, float* to,
                                   int64_t to_stride, bool adds) {
  for (int64_t first = 0; first < left.rows; first += kRows, to += kRows * to_stride) {
    Floats sums[kRows][kVectors] = {};
    const float *element = left.data + first * left.row_stride, *line = right;
    for (int64_t k = 0; k < left.depth; ++k, element += left.depth_stride, line += right_stride) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const float factor = element[row * left.row_stride];
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * Load<Floats>(line + v * kLanes);
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        float* at = to + row * to_stride + v * kLanes;
        Store(at, adds ? Load<Floats>(at) + sums[row][v] : sums[row][v]);
      }
    }
  }
}

// Writes or adds left x right to the columns of `to` from `first_column` on.
__attribute__((noinline)) void Multiply(const Broadcast left, Sheet& right, Sheet& to, bool adds,
                                        int64_t first_column = 0) {
  for (int64_t column = 0; column < right.stride; column += 2 * kLanes) {
    float* at = to[0] + first_column + column;
    if (column + kLanes < right.stride) MultiplyColumns<6, 2>(left, right[0] + column, right.stride, at, to.stride, adds);
    else MultiplyColumns<8, 1>(left, right[0] + column, right.stride, at, to.stride, adds);
  }
}

// Some places of one token's list, with their entries and those entries' gradients.
class Tile {
 public:
  explicit Tile(int64_t width) : entries(kPlaces, width + kRowUnit), gradients(kPlaces, width + kLanes) {}

  // Calls `function` with each tile of a token's list.
  template <class Function>
  void Over(const Keys& keys, int64_t token, int64_t head, Function function) {
    const int64_t bytes = BytesOf(keys.entries.type);
    for (first = 0; first < keys.counts[token]; first += kPlaces) {
      count = std::min<int64_t>(kPlaces, keys.counts[token] - first);
      for (int64_t i = 0; i < count; ++i) {
        offsets_[i] = keys.Offset(token, head, first + i);
        for (int64_t x = 0; x < keys.width * bytes; x += 64) __builtin_prefetch(keys.entries.data + offsets_[i] * bytes + x);
      }
      for (int64_t i = 0; i < count; ++i) keys.Read(offsets_[i], entries[i]);
      function();
    }
  }

  // Some columns of the entries, with a row for each place or for each column.
  Broadcast ByPlace(int64_t start, int64_t size) { return {entries[0] + start, count, size, entries.stride, 1}; }
  Broadcast ByColumn(int64_t start, int64_t size) { return {entries[0] + start, size, count, 1, entries.stride}; }
  // A number for each place and head.
  Broadcast Of(Sheet& sheet, int64_t heads) { return {sheet[0], count, heads, sheet.stride, 1}; }

  // A core drops a long burst of prefetches, so each row's gradient is fetched only a few rows ahead.
  void AddGradients(float* table, const int64_t width) {
    constexpr int64_t kAhead = 4;
    for (int64_t i = -kAhead; i < count; ++i) {
      for (int64_t x = 0; i + kAhead < count && x < width; x += 16) __builtin_prefetch(table + offsets_[i + kAhead] + x, 1);
      if (i < 0) continue;
      float *__restrict to = table + offsets_[i], *__restrict from = gradients[i];
      for (int64_t x = 0; x < width; ++x) to[x] += from[x], from[x] = 0;
    }
  }

  Sheet entries, gradients;
  int64_t first = 0, count = 0;

 private:
  int64_t offsets_[kPlaces];
};

// A task takes every `parts`-th run of tokens, so that all have equal work under a causal mask.
template <class Function>
void OverOwnTokens(int64_t tokens, int64_t part, int64_t parts, Function function) {
  for (int64_t first = part * kTokensOfATask; first < tokens; first += parts * kTokensOfATask) {
    for (int64_t token = first; token < std::min(first + kTokensOfATask, tokens); ++token) function(token);
  }
}

// One task's copy of a table's gradient, as zeros.
float* OwnGradient(const Array& copies, int64_t part) {
  const int64_t size = copies.Size() / copies.shape[0];
  return std::fill_n(copies.As<float>() + part * size, size, 0.0f) - size;
}

int64_t Tasks(int64_t tokens) { return RoundUp(tokens, kTokensOfATask) / kTokensOfATask; }

constexpr int64_t kKeysAtOnce = 3 * kLanes, kHeadsAtOnce = 4, kTokensOfASelection = 64;

// One token's scores of some keys, which lie along the lanes.
MAXMOE_INLINE void ScoreKeys(const float* query, const float* weights, int64_t heads, int64_t size, Sheet& keys,
                             float* scores) {
  Floats totals[3] = {};
  for (int64_t head = 0; head < heads; head += kHeadsAtOnce, query += kHeadsAtOnce * size) {
    Floats sums[kHeadsAtOnce][3] = {};
    const float* line = keys[0];
    for (int64_t k = 0; k < size; ++k, line += kKeysAtOnce) {
#pragma GCC unroll 4
      for (int h = 0; h < kHeadsAtOnce; ++h) {
#pragma GCC unroll 3
        for (int v = 0; v < 3; ++v) sums[h][v] += query[h * size + k] * Load<Floats>(line + v * kLanes);
      }
    }
#pragma GCC unroll 4
    for (int h = 0; h < kHeadsAtOnce; ++h) {
#pragma GCC unroll 3
      for (int v = 0; v < 3; ++v) totals[v] += weights[head + h] * Max(sums[h][v], Floats{});
    }
  }
  Store(scores, totals[0]), Store(scores + kLanes, totals[1]), Store(scores + 2 * kLanes, totals[2]);
}

// Lists the places of the `wanted` largest of more scores. A histogram of their leading bits leaves few to compare.
void ListBest(const float* scores, int64_t count, int64_t wanted, std::vector<uint32_t>& room, int32_t* listed) {
  constexpr int kShift = 20;
  room.resize(2 * count + 1);
  uint32_t *ranks = room.data(), *close = ranks + count, histogram[1 << (32 - kShift)] = {};
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = BitCast<int32_t>(scores[i]);
    ranks[i] = bits ^ (bits >> 31 | 0x80000000u);
  }
  for (int64_t i = 0; i < count; ++i) ++histogram[ranks[i] >> kShift];
  uint32_t bin = std::size(histogram) - 1;
  int64_t missing = wanted, in_bin = 0;
  while (histogram[bin] < missing) missing -= histogram[bin--];
  for (int64_t i = 0; i < count; ++i) close[in_bin] = ranks[i], in_bin += ranks[i] >> kShift == bin;
  std::nth_element(close, close + missing - 1, close + in_bin, std::greater<>());
  const uint32_t bound = close[missing - 1];
  int64_t ties = std::count(close, close + missing, bound);
  for (int64_t i = 0, taken = 0; taken < wanted; ++i) {
    listed[taken] = i;
    taken += ranks[i] > bound;
    if (__builtin_expect(ranks[i] == bound, 0)) taken += ties-- > 0;
  }
}

}  // namespace

// (queries, sinks, tables) -> (results, log sums, peaks, shares or nothing). The first setting is the values' start.
Job SparseForward(const Call& call) {
  const std::vector<Keys> tables = Tables(call, 2);
  const Array queries = call.operands[0], sinks = call.operands[1], out = call.results[0], shares = call.results[3];
  float *log_sums = call.results[1].As<float>(), *peaks = call.results[2].As<float>();
  const int64_t tokens = queries.shape[0], key_heads = tables[0].heads, heads = queries.shape[1] / key_heads;
  const int64_t size = queries.shape[2], start = call.settings[0], values = out.shape[2], most = shares.shape[1];
  auto run = [=](int64_t task) {
    Tile tile(tables[0].width);
    Sheet query(size, heads), scores(kPlaces, heads), weighted(values, heads), state(3, heads), kept(most, heads);
    float *peak = state[0], *total = state[1], *log_sum = state[2];
    auto add_tile = [&](bool keeps) {
      Multiply(tile.ByPlace(0, size), query, scores, false);
      if (keeps) std::copy(scores[0], scores[tile.count], kept[tile.first]);
      for (int64_t h = 0; h < query.stride; h += kLanes) {
        Floats highest = Load<Floats>(peak + h);
        for (int64_t i = 0; i < tile.count; ++i) highest = Max(highest, Load<Floats>(scores[i] + h));
        const Floats fading = Exp(Load<Floats>(peak + h) - highest);
        Floats sum = Load<Floats>(total + h) * fading;
        for (int64_t i = 0; i < tile.count; ++i) {
          const Floats weight = Exp(Load<Floats>(scores[i] + h) - highest);
          Store(scores[i] + h, weight), sum += weight;
        }
        for (int64_t v = 0; v < values; ++v) Store(weighted[v] + h, Load<Floats>(weighted[v] + h) * fading);
        Store(peak + h, highest), Store(total + h, sum);
      }
      Multiply(tile.ByColumn(start, values), scores, weighted, true);
    };
    OverOwnTokens(tokens, task, Tasks(tokens), [&](int64_t token) {
      float* share = shares.As<float>() + token * most;
      std::fill_n(share, most, 0.0f);
      for (int64_t key_head = 0; key_head < key_heads; ++key_head) {
        const int64_t first = (token * key_heads + key_head) * heads;
        query.CopyTransposed(queries.As<float>() + first * size, heads, size);
        weighted.Clear();
        std::fill_n(peak, state.stride, kNoScore), std::fill_n(total, state.stride, 1.0f);
        std::fill_n(log_sum, state.stride, -kNoScore);  // A spare lane then has no share.
        for (const Keys& keys : tables) tile.Over(keys, token, key_head, [&] { add_tile(most && &keys == &tables.back()); });
        for (int64_t h = 0; h < heads; ++h) {
          const float sink = sinks.As<float>()[key_head * heads + h], highest = std::max(peak[h], sink);
          const float fading = std::exp(peak[h] - highest), sum = total[h] * fading + std::exp(sink - highest);
          log_sums[first + h] = log_sum[h] = highest + std::log(sum), peaks[first + h] = peak[h];
          for (int64_t v = 0; v < values; ++v) out.As<float>()[(first + h) * values + v] = weighted[v][h] * (fading / sum);
        }
        for (int64_t i = 0; most && i < tables.back().counts[token]; ++i) {
          Floats sum = {};
          for (int64_t h = 0; h < kept.stride; h += kLanes) sum += Exp(Load<Floats>(kept[i] + h) - Load<Floats>(log_sum + h));
          share[i] += Total(sum);
        }
      }
    });
  };
  return {Tasks(tokens), Entries(tables, tokens) * queries.shape[1] * (size + values), run};
}

// (queries, the results' gradient, log sums, offsets, tables) -> (the queries' gradient, copies of each table's).
Job SparseBackward(const Call& call) {
  const std::vector<Keys> tables = Tables(call, 4);
  const Array queries = call.operands[0], douts = call.operands[1], of_queries = call.results[0];
  const std::vector<Array> copies(call.results + 1, call.results + 1 + tables.size());
  const float *log_sums = call.operands[2].As<float>(), *offsets = call.operands[3].As<float>();
  const int64_t tokens = queries.shape[0], key_heads = tables[0].heads, heads = queries.shape[1] / key_heads;
  const int64_t size = queries.shape[2], start = call.settings[0], values = douts.shape[2], parts = copies[0].shape[0];
  auto run = [=](int64_t part) {
    std::vector<float*> of_tables;
    for (const Array& of_table : copies) of_tables.push_back(OwnGradient(of_table, part));
    Tile tile(tables[0].width);
    Sheet query(size, heads), dout(values, heads), query_rows(heads, size), dout_rows(heads, values);
    Sheet weights(kPlaces, heads), of_scores(kPlaces, heads), of_query(size, heads), log_sum(1, heads), offset(1, heads);
    auto add_tile = [&](float* of_table) {
      Multiply(tile.ByPlace(0, size), query, weights, false);
      Multiply(tile.ByPlace(start, values), dout, of_scores, false);
      for (int64_t i = 0; i < tile.count; ++i) {
        for (int64_t h = 0; h < query.stride; h += kLanes) {
          const Floats weight = Exp(Load<Floats>(weights[i] + h) - Load<Floats>(log_sum[0] + h));
          Store(weights[i] + h, weight);
          Store(of_scores[i] + h, weight * (Load<Floats>(of_scores[i] + h) - Load<Floats>(offset[0] + h)));
        }
      }
      Multiply(tile.ByColumn(0, size), of_scores, of_query, true);
      // Rows past the tile's end are written too, and must stay 0.
      std::fill(weights[tile.count], weights[kPlaces], 0.0f), std::fill(of_scores[tile.count], of_scores[kPlaces], 0.0f);
      Multiply(tile.Of(of_scores, heads), query_rows, tile.gradients, false);
      Multiply(tile.Of(weights, heads), dout_rows, tile.gradients, true, start);
      tile.AddGradients(of_table, tables[0].width);
    };
    OverOwnTokens(tokens, part, parts, [&](int64_t token) {
      for (int64_t key_head = 0; key_head < key_heads; ++key_head) {
        const int64_t first = (token * key_heads + key_head) * heads;
        const float *own_query = queries.As<float>() + first * size, *own_dout = douts.As<float>() + first * values;
        query.CopyTransposed(own_query, heads, size), query_rows.CopyRows(own_query, heads, size);
        dout.CopyTransposed(own_dout, heads, values), dout_rows.CopyRows(own_dout, heads, values);
        log_sum.CopyRows(log_sums + first, 1, heads), offset.CopyRows(offsets + first, 1, heads);
        of_query.Clear();
        for (size_t i = 0; i < tables.size(); ++i) tile.Over(tables[i], token, key_head, [&] { add_tile(of_tables[i]); });
        of_query.WriteTransposed(of_queries.As<float>() + first * size, heads, size);
      }
    });
  };
  return {parts, 3 * Entries(tables, tokens) * queries.shape[1] * (size + values), run};
}

// (queries, weights, table) -> scores.
Job IndexForward(const Call& call) {
  const std::vector<Keys> tables = Tables(call, 2);
  const Array queries = call.operands[0], weights = call.operands[1], scores = call.results[0];
  const int64_t tokens = queries.shape[0], heads = queries.shape[1], size = queries.shape[2], most = scores.shape[1];
  auto run = [=](int64_t task) {
    Tile tile(size);
    Sheet query(size, heads), weight(1, heads), by_head(kPlaces, heads);
    OverOwnTokens(tokens, task, Tasks(tokens), [&](int64_t token) {
      query.CopyTransposed(queries.As<float>() + token * heads * size, heads, size);
      weight.CopyRows(weights.As<float>() + token * heads, 1, heads);
      tile.Over(tables[0], token, 0, [&] {
        Multiply(tile.ByPlace(0, size), query, by_head, false);
        for (int64_t i = 0; i < tile.count; ++i) {
          Floats sum = {};
          for (int64_t h = 0; h < query.stride; h += kLanes) {
            sum += Load<Floats>(weight[0] + h) * Max(Load<Floats>(by_head[i] + h), Floats{});
          }
          scores.As<float>()[token * most + tile.first + i] = Total(sum);
        }
      });
    });
  };
  return {Tasks(tokens), Entries(tables, tokens) * heads * size, run};
}

// (queries, weights, the scores' gradient, table) -> the gradients of the first two, and copies of the table's.
Job IndexBackward(const Call& call) {
  const std::vector<Keys> tables = Tables(call, 3);
  const Array queries = call.operands[0], weights = call.operands[1], incoming = call.operands[2];
  const Array of_queries = call.results[0], of_weights = call.results[1], copies = call.results[2];
  const int64_t tokens = queries.shape[0], heads = queries.shape[1], size = queries.shape[2], most = incoming.shape[1];
  auto run = [=](int64_t part) {
    float* of_table = OwnGradient(copies, part);
    Tile tile(size);
    Sheet query(size, heads), query_rows(heads, size), weight(1, heads), by_head(kPlaces, heads);
    Sheet of_query(size, heads), of_weight(1, heads);
    OverOwnTokens(tokens, part, copies.shape[0], [&](int64_t token) {
      const float* own_query = queries.As<float>() + token * heads * size;
      query.CopyTransposed(own_query, heads, size), query_rows.CopyRows(own_query, heads, size);
      weight.CopyRows(weights.As<float>() + token * heads, 1, heads);
      of_query.Clear(), of_weight.Clear();
      tile.Over(tables[0], token, 0, [&] {
        Multiply(tile.ByPlace(0, size), query, by_head, false);
        for (int64_t i = 0; i < tile.count; ++i) {
          const float of_score = incoming.As<float>()[token * most + tile.first + i];
          for (int64_t h = 0; h < query.stride; h += kLanes) {
            const Floats score = Load<Floats>(by_head[i] + h);
            Store(of_weight[0] + h, Load<Floats>(of_weight[0] + h) + of_score * Max(score, Floats{}));
            Store(by_head[i] + h, score > 0.0f ? of_score * Load<Floats>(weight[0] + h) : Floats{});
          }
        }
        Multiply(tile.ByColumn(0, size), by_head, of_query, true);
        Multiply(tile.Of(by_head, heads), query_rows, tile.gradients, false);
        tile.AddGradients(of_table, size);
      });
      of_query.WriteTransposed(of_queries.As<float>() + token * heads * size, heads, size);
      std::copy_n(of_weight[0], heads, of_weights.As<float>() + token * heads);
    });
  };
  return {copies.shape[0], 3 * Entries(tables, tokens) * heads * size, run};
}

// (queries, weights, table) -> each token's best places. The neighbouring tokens of one text share each tile of keys.
Job IndexSelect(const Call& call) {
  const std::vector<Keys> tables = Tables(call, 2);
  const Array queries = call.operands[0], weights = call.operands[1], listed = call.results[0];
  const int64_t tokens = queries.shape[0], heads = queries.shape[1], size = queries.shape[2], wanted = listed.shape[1];
  const int64_t tasks = RoundUp(tokens, kTokensOfASelection) / kTokensOfASelection;
  auto run = [=](int64_t task) {
    const Keys& keys = tables[0];
    const int64_t start = (tasks - 1 - task) * kTokensOfASelection, stop = std::min(start + kTokensOfASelection, tokens);
    Sheet entry(1, size), transposed(size, kKeysAtOnce);
    std::vector<float> scores;
    std::vector<uint32_t> room;
    for (int64_t first = start, end = start; first < stop; first = end) {
      while (end < stop && keys.bases[end] == keys.bases[first]) ++end;
      const int64_t most = *std::max_element(keys.counts + first, keys.counts + end);
      const int64_t stride = most > wanted ? RoundUp(most, kKeysAtOnce) : 0;
      scores.resize((end - first) * stride);
      for (int64_t place = 0; place < stride; place += kKeysAtOnce) {
        for (int64_t i = 0; i < std::min(kKeysAtOnce, most - place); ++i) {
          keys.Read(keys.Offset(first, 0, place + i), entry[0]);
          for (int64_t k = 0; k < size; ++k) transposed[k][i] = entry[0][k];
        }
        for (int64_t token = first; token < end; ++token) {
          if (keys.counts[token] <= std::max(place, wanted)) continue;
          ScoreKeys(queries.As<float>() + token * heads * size, weights.As<float>() + token * heads, heads, size,
                    transposed, &scores[(token - first) * stride + place]);
        }
      }
      for (int64_t token = first; token < end; ++token) {
        int32_t* own = listed.As<int32_t>() + token * wanted;
        if (keys.counts[token] <= wanted) std::iota(own, own + wanted, 0);
        else ListBest(&scores[(token - first) * stride], keys.counts[token], wanted, room, own);
      }
    }
  };
  return {tasks, Entries(tables, tokens) * heads * size, run};
}

}  // namespace maxmoe
