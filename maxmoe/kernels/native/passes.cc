// The work between the products, each as one pass over memory. XLA:CPU takes several for each, through float32 copies.
//
// Arrays are float32 or bfloat16, and the arithmetic is in float32. The shapes alone decide how a pass is cut into
// tasks, so no sum depends on the number of threads.

#include "arithmetic.h"
#include "call.h"
#include "pack.h"

namespace maxmoe {
namespace {

constexpr int64_t kValuesInATask = 16 << 10;
constexpr int64_t kMultiplyAddsOfAValue = 32;  // They take as long as a pass takes for one value.
constexpr int64_t kBytesReadAhead = 2048;

// A run of values. Those past its end read as zero, and are not written.
struct Line {
  char* data;
  int64_t size;
  bool is_bfloat16, bypasses_cache;

  MAXMOE_INLINE Floats Get(int64_t at) const {
    if (!is_bfloat16) return LoadFirst<Floats>(data + 4 * at, 4 * (size - at));
    auto values = LoadFirst<Vector<uint16_t>>(data + 2 * at, 2 * (size - at));
#if defined(__AVX512F__)
    return BitCast<Floats>(BitCast<Words>(_mm512_cvtepu16_epi32(BitCast<__m256i>(values))) << 16);
#elif defined(__AVX2__)
    return BitCast<Floats>(BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(values))) << 16);
#else
    return BitCast<Floats>(__builtin_convertvector(values, Words) << 16);
#endif
  }

  // For the first reading of each value. The CPU's own prefetcher stops at the end of each page.
  MAXMOE_INLINE Floats Next(int64_t at) const {
    __builtin_prefetch(data + (is_bfloat16 ? 2 : 4) * at + kBytesReadAhead, 0, 2);
    return Get(at);
  }

  MAXMOE_INLINE void Put(int64_t at, Floats values) const {
    if (is_bfloat16) StoreFirst(data + 2 * at, Rounded(values), 2 * (size - at), bypasses_cache);
    else StoreFirst(data + 4 * at, values, 4 * (size - at), bypasses_cache);
  }
};

// An array as rows along its last axis.
struct Rows {
  Rows(const Array& array)
      : data(array.data), columns(array.shape[array.rank - 1]), count(columns ? array.Size() / columns : 0),
        bytes(BytesOf(array.type)),
        bypasses_cache(kHasAmx && columns * bytes % 64 == 0 && count * columns * bytes >= kLargeBytes) {}

  MAXMOE_INLINE Line operator[](int64_t row) const {
    return {data + row * columns * bytes, columns, bytes == 2, bypasses_cache};
  }

  char* data;
  int64_t columns, count, bytes;
  bool bypasses_cache;
};

// Calls each(row, task) for all rows, in so many tasks, or by default in tasks of a size that suits the threads.
template <class Each>
Job ForRows(const Rows& rows, Each each, int64_t tasks = 0) {
  const int64_t count = rows.count, values = count * rows.columns;
  if (!tasks) tasks = std::min(count, CeilDiv(values, kValuesInATask));
  return {tasks, kMultiplyAddsOfAValue * values, [=](int64_t task) {
            const Each own = each;  // No store can change a local copy, so it stays in registers.
            for (int64_t row = task * count / tasks, end = (task + 1) * count / tasks; row < end; ++row) own(row, task);
            FinishStores();
          }};
}

Line Whole(const Array& array) { return {array.data, array.Size(), array.type == Type::kBfloat16}; }

// Calls values_at(i) for each vector of so many values. Each task sums their squares into its own one of `parts`.
template <class ValuesAt>
Job SumOfSquares(int64_t size, const Array& parts, ValuesAt values_at) {
  const int64_t tasks = parts.Size();
  return {tasks, kMultiplyAddsOfAValue * size, [=, sums = parts.As<float>()](int64_t task) {
            const ValuesAt own = values_at;
            const int64_t length = CeilDiv(size, tasks * kLanes) * kLanes, end = std::min(size, (task + 1) * length);
            double total = 0;  // A long sum in float32 would come out too low.
            for (int64_t i = task * length; i < end;) {
              Floats squares = {};
              for (int64_t stop = std::min(end, i + 256 * kLanes); i < stop; i += kLanes) {
                Floats values = own(i);
                squares += values * values;
              }
              total += Total(squares);
            }
            sums[task] = total;
          }};
}

// The constants of kernels/ops/activation.py. Without a limit, it is infinite.
struct Activation {
  explicit Activation(const float* settings)
      : limit(settings[0] > 0 ? settings[0] : kInfinity), alpha(settings[1]), offset(settings[2]),
        cubic(settings[3]) {}

  // The sigmoid's argument, and its slope.
  MAXMOE_INLINE Floats Argument(Floats x) const { return x * (alpha + cubic * x * x); }
  MAXMOE_INLINE Floats ArgumentSlope(Floats x) const { return alpha + 3 * cubic * x * x; }

  MAXMOE_INLINE Floats Capped(Floats x) const { return x > limit ? limit - Floats{} : x; }
  MAXMOE_INLINE Floats Linear(Floats up) const { return offset - Capped(-Capped(up)); }

  // The gradient of `Capped`. At the limit it is a half, as JAX has it.
  MAXMOE_INLINE Floats Slope(Floats x) const {
    return x > limit ? Floats{} : x == limit ? 0.5f - Floats{} : 1.0f - Floats{};
  }

  float limit, alpha, offset, cubic;
};

}  // namespace

// (x, scale) -> out. The one setting is epsilon.
Job NormForward(const Call& call) {
  const Rows inputs = call.operands[0], outputs = call.results[0];
  const Line scale = Rows(call.operands[1])[0];
  return ForRows(inputs, [=, epsilon = call.settings[0]](int64_t row, int64_t) {
    const Line x = inputs[row], out = outputs[row];
    Floats squares = {};
    for (int64_t i = 0; i < x.size; i += kLanes) squares += x.Next(i) * x.Get(i);
    const float inverse = 1 / std::sqrt(Total(squares) / x.size + epsilon);
    for (int64_t i = 0; i < x.size; i += kLanes) out.Put(i, x.Get(i) * inverse * scale.Get(i));
  });
}

// (x, scale, dout) -> (dx, dscale). Each task has a row of dscale for its own sums, and must have a row of x.
Job NormBackward(const Call& call) {
  const Rows inputs = call.operands[0], incoming = call.operands[2];
  const Rows outgoing = call.results[0], parts = call.results[1];
  const Line scale = Rows(call.operands[1])[0];
  auto each = [=, epsilon = call.settings[0]](int64_t row, int64_t task) {
    const Line x = inputs[row], dout = incoming[row], dx = outgoing[row], dscale{parts[task].data, parts.columns};
    Floats squares = {}, products = {};
    for (int64_t i = 0; i < x.size; i += kLanes) {
      Floats value = x.Next(i);
      squares += value * value;
      products += value * dout.Next(i) * scale.Get(i);
    }
    const float inverse = 1 / std::sqrt(Total(squares) / x.size + epsilon), mean = Total(products) * inverse / x.size;
    const bool is_first = row == task * inputs.count / parts.count;
    for (int64_t i = 0; i < x.size; i += kLanes) {
      Floats normed = x.Get(i) * inverse, gradient = dout.Get(i);
      dx.Put(i, (gradient * scale.Get(i) - normed * mean) * inverse);
      dscale.Put(i, (is_first ? Floats{} : dscale.Get(i)) + gradient * normed);
    }
  };
  return ForRows(inputs, each, parts.count);
}

// (gate, up, each row's weight) -> out.
Job ActivationForward(const Call& call) {
  const Rows gates = call.operands[0], ups = call.operands[1], outputs = call.results[0];
  const float* weights = call.operands[2].As<float>();
  return ForRows(gates, [=, activation = Activation(call.settings)](int64_t row, int64_t) {
    const Line gate = gates[row], up = ups[row], out = outputs[row];
    const float weight = weights[row];
    for (int64_t i = 0; i < gate.size; i += kLanes) {
      Floats capped = activation.Capped(gate.Next(i));
      out.Put(i, capped * Sigmoid(activation.Argument(capped)) * activation.Linear(up.Next(i)) * weight);
    }
  });
}

// (gate, up, each row's weight, dout) -> (dgate, dup, dweights).
Job ActivationBackward(const Call& call) {
  const Rows gates = call.operands[0], ups = call.operands[1], incoming = call.operands[3];
  const Rows dgates = call.results[0], dups = call.results[1];
  float *weights = call.operands[2].As<float>(), *dweights = call.results[2].As<float>();
  return ForRows(gates, [=, activation = Activation(call.settings)](int64_t row, int64_t) {
    const Line gates_line = gates[row], ups_line = ups[row], dout = incoming[row], dgate = dgates[row], dup = dups[row];
    const float weight = weights[row];
    Floats products = {};
    for (int64_t i = 0; i < dout.size; i += kLanes) {
      Floats gate = gates_line.Next(i), up = ups_line.Next(i), gradient = dout.Next(i);
      Floats capped = activation.Capped(gate), sigmoid = Sigmoid(activation.Argument(capped));
      Floats swish = capped * sigmoid, of_swish = gradient * activation.Linear(up);
      products += of_swish * swish;
      Floats of_gate = of_swish * weight * (sigmoid + activation.ArgumentSlope(capped) * swish * (1.0f - sigmoid));
      Floats of_up = gradient * weight * swish;
      if (activation.limit < kInfinity) of_gate *= activation.Slope(gate), of_up *= activation.Slope(Max(up, -up));
      dgate.Put(i, of_gate), dup.Put(i, of_up);
    }
    dweights[row] = Total(products);
  });
}

// (up, each row's weight) -> out.
Job SquaredReluForward(const Call& call) {
  const Rows ups = call.operands[0], outputs = call.results[0];
  const float* weights = call.operands[1].As<float>();
  return ForRows(ups, [=](int64_t row, int64_t) {
    const Line up = ups[row], out = outputs[row];
    for (int64_t i = 0; i < up.size; i += kLanes) {
      Floats positive = Max(Floats{}, up.Next(i));
      out.Put(i, positive * positive * weights[row]);
    }
  });
}

// (up, each row's weight, dout) -> (dup, dweights).
Job SquaredReluBackward(const Call& call) {
  const Rows ups = call.operands[0], incoming = call.operands[2], dups = call.results[0];
  float *weights = call.operands[1].As<float>(), *dweights = call.results[1].As<float>();
  return ForRows(ups, [=](int64_t row, int64_t) {
    const Line up = ups[row], dout = incoming[row], dup = dups[row];
    Floats products = {};
    for (int64_t i = 0; i < up.size; i += kLanes) {
      Floats positive = Max(Floats{}, up.Next(i)), product = dout.Next(i) * positive;
      products += product * positive;
      dup.Put(i, product * (2 * weights[row]));
    }
    dweights[row] = Total(products);
  });
}

// (rows, indices of [results, terms]) -> for each result, the sum of the rows that it names. One past them all adds 0.
Job SumRows(const Call& call) {
  const Rows sources = call.operands[0], outputs = call.results[0];
  const uint32_t* indices = call.operands[1].As<uint32_t>();
  const int64_t terms = call.operands[1].shape[1];
  Job job = ForRows(outputs, [=](int64_t row, int64_t) {
    const uint32_t *own = indices + row * terms, *later = indices + std::min(row + 2, outputs.count - 1) * terms;
    const Line out = outputs[row];
    for (int64_t i = 0; i < out.size; i += kLanes) {
      Floats sum = {};
      for (int64_t term = 0; term < terms; ++term) {
        __builtin_prefetch(sources[later[term]].data + i * sources.bytes, 0, 2);
        if (own[term] < sources.count) sum += sources[own[term]].Get(i);
      }
      out.Put(i, sum);
    }
  });
  job.multiply_adds *= terms;
  return job;
}

// (logits, targets, weights) -> (each row's log-sum-exp, the gradient of the weighted loss). The setting is the z-loss.
Job SoftmaxGradient(const Call& call) {
  const Rows all_logits = call.operands[0], gradients = call.results[1];
  const int32_t* targets = call.operands[1].As<int32_t>();
  float *weights = call.operands[2].As<float>(), *log_sums = call.results[0].As<float>();
  return ForRows(all_logits, [=, z_loss = call.settings[0]](int64_t row, int64_t) {
    const Line logits = all_logits[row], gradient = gradients[row];
    thread_local std::vector<float> buffer;
    buffer.resize(logits.size + kLanes);
    float* const powers = buffer.data();
    auto padded = [&](Floats values, int64_t at) {
      if (at + kLanes <= logits.size) return values;
      return LaneNumbers() < float(logits.size - at) ? values : -kInfinity - Floats{};
    };
    Floats highest = -kInfinity - Floats{}, sums = {};
    for (int64_t i = 0; i < logits.size; i += kLanes) highest = Max(highest, padded(logits.Next(i), i));
    const float peak = Largest(highest);
    for (int64_t i = 0; i < logits.size; i += kLanes) {
      Floats power = Exp(padded(logits.Get(i), i) - peak);
      Store(powers + i, power);
      sums += power;
    }
    const float sum = Total(sums), log_sum = log_sums[row] = peak + std::log(sum);
    const float factor = (1 + 2 * z_loss * log_sum) / sum, weight = weights[row];
    const int64_t target = targets[row];
    for (int64_t i = 0; i < logits.size; i += kLanes) {
      Floats error = Load<Floats>(powers + i) * factor;
      if (uint64_t(target - i) < kLanes) error = LaneNumbers() == float(target - i) ? error - 1.0f : error;
      gradient.Put(i, error * weight);
    }
  });
}

// values -> each task's sum of squares.
Job SumSquares(const Call& call) {
  const Line values = Whole(call.operands[0]);
  return SumOfSquares(values.size, call.results[0], [=](int64_t i) { return values.Next(i); });
}

// (parameters, mu, nu, gradients, this step's numbers) -> (parameters, mu, nu, each task's sum of squared parameters).
//
// The first three results lie where their operands do.
Job AdamW(const Call& call) {
  struct OfStep {
    float clipping, rate, mu_correction, nu_correction;
  };
  struct Settings {
    float b1, b1_complement, b2, b2_complement, epsilon, epsilon_root, decay;
  };
  const auto step = Load<OfStep>(call.operands[4].data);
  const auto adam = Load<Settings>(call.settings);
  const float mu_factor = 1 / step.mu_correction, nu_factor = 1 / step.nu_correction;
  const Line gradients = Whole(call.operands[3]);
  return SumOfSquares(gradients.size, call.results[3], [=, parameters_data = call.results[0].data,
                                                        mu_data = call.results[1].data,
                                                        nu_data = call.results[2].data](int64_t i) {
    const Line parameters{parameters_data, gradients.size}, mus{mu_data, gradients.size}, nus{nu_data, gradients.size};
    Floats gradient = gradients.Next(i) * step.clipping, parameter = parameters.Next(i);
    Floats mu = adam.b1 * mus.Next(i) + adam.b1_complement * gradient;
    Floats nu = adam.b2 * nus.Next(i) + adam.b2_complement * (gradient * gradient);
    Floats direction = mu * mu_factor / (SquareRoot(nu * nu_factor + adam.epsilon_root) + adam.epsilon);
    parameters.Put(i, parameter - step.rate * (direction + adam.decay * parameter)), mus.Put(i, mu), nus.Put(i, nu);
    return parameters.Get(i);
  });
}

}  // namespace maxmoe
