// A call of one of training's kernels. It is free of XLA's headers, which take seconds to compile for each file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace maxmoe {

enum class Type { kInt32, kFloat32, kRoundedFloat32, kBfloat16, kFloat8E4M3, kFloat8E5M2, kInt8 };

constexpr int64_t BytesOf(Type type) { return type < Type::kBfloat16 ? 4 : type == Type::kBfloat16 ? 2 : 1; }

struct Array {
  char* data;
  Type type;
  int64_t rank, shape[8];

  int64_t Size() const {
    int64_t size = 1;
    for (int axis = 0; axis < rank; ++axis) size *= shape[axis];
    return size;
  }
  template <class T>
  T* As() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Call {
  const Array *operands, *results;
  const float* settings;
  int64_t threads;
};

// What a kernel asks of the thread pool: `run` for each index below `count`, in any order. Or else it refuses the call.
struct Job {
  int64_t count, multiply_adds;
  std::function<void(int64_t)> run;
  std::string refusal = "";
};

inline Job Refusal(std::string reason) { return {0, 0, nullptr, std::move(reason)}; }

// These are in products.cc.
Job GroupedMatmul(const Call&);
Job AttentionForward(const Call&);
Job AttentionBackward(const Call&);

// These are in passes.cc.
Job NormForward(const Call&);
Job NormBackward(const Call&);
Job ActivationForward(const Call&);
Job ActivationBackward(const Call&);
Job SquaredReluForward(const Call&);
Job SquaredReluBackward(const Call&);
Job SumRows(const Call&);
Job SoftmaxGradient(const Call&);
Job SumSquares(const Call&);
Job AdamW(const Call&);

// These are in recurrence.cc.
Job RecurrenceForward(const Call&);
Job RecurrenceBackward(const Call&);

// These are in sparse.cc.
Job SparseForward(const Call&);
Job SparseBackward(const Call&);
Job IndexForward(const Call&);
Job IndexBackward(const Call&);
Job IndexSelect(const Call&);

}  // namespace maxmoe
