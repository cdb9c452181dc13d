// The recurrence of kernels/recurrence/interface.py, a token at a time. All arrays are float32.
//
// A state's columns never meet, and nor do its rows in the sums that run the other way. So each pass takes a narrow
// strip of the state through a whole chunk of tokens, while that strip stays in the L1 cache.

#include <algorithm>

#include "arithmetic.h"
#include "call.h"

namespace maxmoe {
namespace {

constexpr int64_t kChunk = 64, kWidth = 2 * kLanes;

// Two vectors, so that each sum has two chains of additions.
struct Strip {
  Floats low, high;

  // The first `count` values from there, or all of a strip, and zeros after them.
  static MAXMOE_INLINE Strip Of(const float* from, int64_t count = kWidth) {
    return {LoadFirst<Floats>(from, 4 * count), LoadFirst<Floats>(from + kLanes, 4 * (count - kLanes))};
  }
  MAXMOE_INLINE void Put(float* to, int64_t count = kWidth) const {
    StoreFirst(to, low, 4 * count), StoreFirst(to + kLanes, high, 4 * (count - kLanes));
  }
  MAXMOE_INLINE void AddTo(float* to, int64_t count) const { (Of(to, count) + *this).Put(to, count); }
  MAXMOE_INLINE float Sum() const { return Total(low + high); }
  MAXMOE_INLINE Strip operator+(Strip other) const { return {low + other.low, high + other.high}; }
  MAXMOE_INLINE Strip operator-(Strip other) const { return {low - other.low, high - other.high}; }
  MAXMOE_INLINE Strip operator*(Strip other) const { return {low * other.low, high * other.high}; }
  MAXMOE_INLINE Strip operator*(float factor) const { return {low * factor, high * factor}; }
};

constexpr int64_t StripsOf(int64_t columns) { return (columns + kWidth - 1) / kWidth; }

// A matrix that is stored strip by strip.
class State {
 public:
  State(int64_t rows, int64_t columns) : rows_(rows), columns_(columns), strips_(rows * StripsOf(columns)) {}

  Strip* From(int64_t column) { return strips_.data() + column / kWidth * rows_; }

  void Read(const float* from) {
    for (int64_t row = 0; row < rows_; ++row)
      for (int64_t at = 0; at < columns_; at += kWidth)
        From(at)[row] = Strip::Of(from + row * columns_ + at, columns_ - at);
  }
  void Write(float* to) {
    for (int64_t row = 0; row < rows_; ++row)
      for (int64_t at = 0; at < columns_; at += kWidth) From(at)[row].Put(to + row * columns_ + at, columns_ - at);
  }
  void ReadTransposed(const float* from) {
    for (int64_t at = 0; at < columns_; at += kWidth) {
      for (int64_t row = 0; row < rows_; ++row) {
        float values[kWidth] = {};
        for (int64_t i = 0; i < std::min(kWidth, columns_ - at); ++i) values[i] = from[(at + i) * rows_ + row];
        From(at)[row] = Strip::Of(values);
      }
    }
  }

 private:
  int64_t rows_, columns_;
  std::vector<Strip> strips_;
};

// The operands that both passes start with: (starts, query, key, value, log_decay, strength, first state).
struct Inputs {
  explicit Inputs(const Call& call)
      : starts(call.operands[0].As<int32_t>()), query(call.operands[1].As<float>()), key(call.operands[2].As<float>()),
        value(call.operands[3].As<float>()), log_decay(call.operands[4].As<float>()),
        strength(call.operands[5].As<float>()), state(call.operands[6].As<float>()), rows(call.operands[3].shape[0]),
        length(call.operands[3].shape[1]), heads(call.operands[3].shape[2]), group(call.operands[3].shape[3]),
        key_size(call.operands[2].shape[3]), value_size(call.operands[3].shape[4]), decays(call.operands[4].shape[4]) {}

  int64_t MultiplyAdds() const { return 4 * rows * length * heads * group * key_size * value_size; }

  const int32_t* starts;
  const float *query, *key, *value, *log_decay, *strength, *state;
  int64_t rows, length, heads, group, key_size, value_size, decays;
};

// Some tokens of one head of values, with their decays worked out. A document's first token has a decay of 0.
// After the last token comes one that changes nothing.
class Chunk {
 public:
  // `head` counts the heads of values of all rows.
  Chunk(const Inputs& in, int64_t head)
      : in_(in), row_(head / (in.heads * in.group)), head_(head % (in.heads * in.group)),
        stride_(StripsOf(in.key_size) * kWidth), values_(4 * (std::min(kChunk, in.length) + 1) * stride_) {}

  void Read(int64_t first) {
    first_ = row_ * in_.length + first;
    count = std::min(kChunk, in_.length - first);
    const Strip ones{1.0f - Floats{}, 1.0f - Floats{}};
    for (int64_t t = 0; t <= count; ++t) {
      const Strip alike = ones * (t == count ? 1 : Starts(t) ? 0 : std::exp(in_.log_decay[Head(t) * in_.decays]));
      for (int64_t at = 0; at < in_.key_size; at += kWidth) {
        const int64_t left = t < count ? in_.key_size - at : 0, from = KeyHead(t) * in_.key_size + at;
        Strip decay = alike, key = Strip::Of(in_.key + from, left);
        if (in_.decays > 1 && t < count && !Starts(t)) {
          const Strip logarithm = Strip::Of(in_.log_decay + Head(t) * in_.decays + at, left);
          decay = {Exp(logarithm.low), Exp(logarithm.high)};
        }
        Strip::Of(in_.query + from, left).Put(Query(t) + at);
        key.Put(Key(t) + at), decay.Put(Decay(t) + at), (key * decay).Put(DecayedKey(t) + at);
      }
    }
  }

  // Where token t lies among all tokens' heads of values, and among their heads of keys.
  int64_t Head(int64_t t) const { return (first_ + t) * in_.heads * in_.group + head_; }
  int64_t KeyHead(int64_t t) const { return (first_ + t) * in_.heads + head_ / in_.group; }
  bool Starts(int64_t t) const { return in_.starts[first_ + t]; }
  float* Query(int64_t t) { return values_.data() + 4 * t * stride_; }
  float* Key(int64_t t) { return Query(t) + stride_; }
  float* Decay(int64_t t) { return Query(t) + 2 * stride_; }
  float* DecayedKey(int64_t t) { return Query(t) + 3 * stride_; }

  int64_t count = 0;

 private:
  const Inputs& in_;
  int64_t row_, head_, stride_, first_ = 0;
  std::vector<float> values_;
};

template <bool kCorrects>
void RunForward(const Inputs& in, int64_t head, float* outputs, float* last_state, float* errors) {
  const int64_t keys = in.key_size, values = in.value_size;
  State state(keys, values);
  state.Read(in.state + head * keys * values);
  Chunk chunk(in, head);
  for (int64_t first = 0; first < in.length; first += kChunk) {
    chunk.Read(first);
    for (int64_t column = 0; column < values; column += kWidth) {
      Strip* __restrict rows = state.From(column);
      Strip recalled = {};
      for (int64_t k = 0; kCorrects && k < keys; ++k) recalled = recalled + rows[k] * chunk.DecayedKey(0)[k];
      for (int64_t t = 0; t < chunk.count; ++t) {
        const int64_t at = chunk.Head(t) * values + column, left = values - column;
        const float *query = chunk.Query(t), *key = chunk.Key(t), *decay = chunk.Decay(t);
        const float* next = chunk.DecayedKey(t + 1);
        const Strip error = Strip::Of(in.value + at, left) - recalled, write = error * in.strength[chunk.Head(t)];
        Strip output = {};
        recalled = Strip{};
        for (int64_t k = 0; k < keys; ++k) {
          const Strip row = rows[k] = rows[k] * decay[k] + write * key[k];
          output = output + row * query[k];
          if (kCorrects) recalled = recalled + row * next[k];
        }
        output.Put(outputs + at, left);
        if (errors) error.Put(errors + at, left);
      }
    }
  }
  state.Write(last_state + head * keys * values);
}

// The backward pass's further operands and its results. Its `value` holds the forward pass's errors.
struct Gradients {
  explicit Gradients(const Call& call)
      : outputs(call.operands[7].As<float>()), last_state(call.operands[8].As<float>()),
        query(call.results[0].As<float>()), key(call.results[1].As<float>()), value(call.results[2].As<float>()),
        log_decay(call.results[3].As<float>()), strength(call.results[4].As<float>()),
        first_state(call.results[5].As<float>()), parts(call.results[0].shape[3]) {}

  const float *outputs, *last_state;
  float *query, *key, *value, *log_decay, *strength, *first_state;
  int64_t parts;  // So many tasks share each head of keys, and each has its own part of that head's gradients.
};

// Takes the state's gradient back through the row, which needs no state. That gives the gradients of the values and the
// strengths. The state's gradient at the end of each chunk goes into `ends`.
template <bool kCorrects>
void BackThroughValues(const Inputs& in, const Gradients& of, int64_t head, float* ends) {
  const int64_t keys = in.key_size, values = in.value_size;
  State gradient(keys, values);
  gradient.Read(of.last_state + head * keys * values);
  Chunk chunk(in, head);
  for (int64_t first = (in.length - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
    gradient.Write(ends + first / kChunk * keys * values);
    chunk.Read(first);
    for (int64_t column = 0; column < values; column += kWidth) {
      Strip* __restrict rows = gradient.From(column);
      Strip of_value = {};  // That of the token after this one.
      for (int64_t t = chunk.count - 1; t >= 0; --t) {
        const int64_t at = chunk.Head(t) * values + column, left = values - column;
        const float *query = chunk.Query(t), *key = chunk.Key(t);
        const float *next_decay = chunk.Decay(t + 1), *next_key = chunk.DecayedKey(t + 1);
        const Strip of_output = Strip::Of(of.outputs + at, left);
        Strip of_write = {};
        for (int64_t k = 0; k < keys; ++k) {
          Strip row = rows[k] * next_decay[k] + of_output * query[k];
          if (kCorrects) row = row - of_value * next_key[k];
          rows[k] = row;
          of_write = of_write + row * key[k];
        }
        of_value = of_write * in.strength[chunk.Head(t)];
        of_value.Put(of.value + at, left);
        float& of_strength = of.strength[chunk.Head(t)];
        of_strength = (column ? of_strength : 0) + (of_write * Strip::Of(in.value + at, left)).Sum();
      }
      for (int64_t k = 0; k < keys; ++k) {
        rows[k] = rows[k] * chunk.Decay(0)[k];
        if (kCorrects) rows[k] = rows[k] - of_value * chunk.DecayedKey(0)[k];
      }
    }
  }
  gradient.Write(of.first_state + head * keys * values);
}

// Gives the gradients of the queries, the keys and the decays, which are sums along the state's rows. So here the state
// is transposed. In each chunk its gradient goes back once more, and then the state itself goes forward.
template <bool kCorrects>
void BackThroughKeys(const Inputs& in, const Gradients& of, int64_t head, const float* ends) {
  const int64_t keys = in.key_size, values = in.value_size, in_a_part = in.group / of.parts;
  const int64_t part = head % in.group / in_a_part;
  const bool is_first_of_part = head % in_a_part == 0;
  State state(values, keys), gradient(values, keys);
  state.ReadTransposed(in.state + head * keys * values);
  Chunk chunk(in, head);
  for (int64_t first = 0; first < in.length; first += kChunk) {
    gradient.ReadTransposed(ends + first / kChunk * keys * values);
    chunk.Read(first);
    auto of_token = [&](const float* array, int64_t t) { return array + chunk.Head(t) * values; };
    for (int64_t column = 0; column < keys; column += kWidth) {
      Strip *__restrict rows = state.From(column), *__restrict of_rows = gradient.From(column);
      Strip as_written[kChunk];  // Each key's gradient from its write.
      for (int64_t t = chunk.count - 1; t >= 0; --t) {
        const float *error = of_token(in.value, t), *of_output = of_token(of.outputs, t);
        const float* of_next_value = of_token(of.value, std::min(t + 1, chunk.count - 1));
        const Strip query = Strip::Of(chunk.Query(t) + column), next_decay = Strip::Of(chunk.Decay(t + 1) + column);
        const Strip next_key = Strip::Of(chunk.DecayedKey(t + 1) + column);
        Strip sum = {};
        for (int64_t v = 0; v < values; ++v) {
          Strip row = of_rows[v] * next_decay + query * of_output[v];
          if (kCorrects) row = row - next_key * of_next_value[v];
          of_rows[v] = row;
          sum = sum + row * error[v];
        }
        as_written[t] = sum * in.strength[chunk.Head(t)];
      }
      // A log-decay's gradient is the sum of the decayed state times its gradient. From one token to the next, that
      // changes only by the terms of the token's own read and write.
      Strip of_decay = {};
      for (int64_t v = 0; v < values; ++v) {
        Strip row = of_rows[v] * Strip::Of(chunk.Decay(0) + column);
        if (kCorrects) row = row - Strip::Of(chunk.DecayedKey(0) + column) * of_token(of.value, 0)[v];
        of_decay = of_decay + row * rows[v];
      }
      for (int64_t t = 0; t < chunk.count; ++t) {
        const float *error = of_token(in.value, t), *of_output = of_token(of.outputs, t);
        const float* of_value = of_token(of.value, t);
        const Strip key = Strip::Of(chunk.Key(t) + column), decay = Strip::Of(chunk.Decay(t) + column);
        const Strip writing = key * in.strength[chunk.Head(t)];
        Strip of_query = {}, as_recalled = {};
        for (int64_t v = 0; v < values; ++v) {
          Strip row = rows[v] * decay;
          if (kCorrects) as_recalled = as_recalled - row * of_value[v];
          rows[v] = row = row + writing * error[v];
          of_query = of_query + row * of_output[v];
        }
        const int64_t at = (chunk.KeyHead(t) * of.parts + part) * keys + column, left = keys - column;
        const Strip of_key = as_written[t] + as_recalled;
        if (is_first_of_part) of_query.Put(of.query + at, left), of_key.Put(of.key + at, left);
        else of_query.AddTo(of.query + at, left), of_key.AddTo(of.key + at, left);
        if (chunk.Starts(t)) of_decay = Strip{};
        float* of_log_decay = of.log_decay + chunk.Head(t) * in.decays;
        if (in.decays > 1) of_decay.Put(of_log_decay + column, left);
        else *of_log_decay = (column ? *of_log_decay : 0) + of_decay.Sum();
        of_decay = of_decay - Strip::Of(chunk.Query(t) + column) * of_query + key * (as_written[t] - as_recalled);
      }
    }
  }
}

}  // namespace

// `Inputs` -> (outputs, the last state, each token's error or nothing). The setting says whether it is the delta rule.
Job RecurrenceForward(const Call& call) {
  const Inputs in(call);
  float *outputs = call.results[0].As<float>(), *last_state = call.results[1].As<float>();
  float* errors = call.results[2].Size() ? call.results[2].As<float>() : nullptr;
  const auto run = call.settings[0] ? RunForward<true> : RunForward<false>;
  return {in.rows * in.heads * in.group, in.MultiplyAdds(),
          [=](int64_t head) { run(in, head, outputs, last_state, errors); }};
}

// `Inputs` and the gradients of the two results -> the gradients of all inputs but the starts.
Job RecurrenceBackward(const Call& call) {
  const Inputs in(call);
  const Gradients of(call);
  const auto through_values = call.settings[0] ? BackThroughValues<true> : BackThroughValues<false>;
  const auto through_keys = call.settings[0] ? BackThroughKeys<true> : BackThroughKeys<false>;
  return {in.rows * in.heads * of.parts, 3 * in.MultiplyAdds(), [=](int64_t task) {
            std::vector<float> ends((in.length + kChunk - 1) / kChunk * in.key_size * in.value_size);
            for (int64_t count = in.group / of.parts, head = task * count; head < (task + 1) * count; ++head) {
              through_values(in, of, head, ends.data());
              through_keys(in, of, head, ends.data());
            }
          }};
}

}  // namespace maxmoe
