// The one XLA FFI handler of all training's kernels. Each further handler would take a second to compile.

#include <optional>

#include "call.h"
#include "handler.h"

namespace maxmoe {
namespace {

// These are the kernels of the part that is being built.
constexpr std::pair<std::string_view, Job (*)(const Call&)> kKernels[] = {
#if defined(MAXMOE_TRAINING)
    {"grouped_matmul", GroupedMatmul},
    {"attention_forward", AttentionForward},
    {"attention_backward", AttentionBackward},
    {"norm_forward", NormForward},
    {"norm_backward", NormBackward},
    {"activation_forward", ActivationForward},
    {"activation_backward", ActivationBackward},
    {"squared_relu_forward", SquaredReluForward},
    {"squared_relu_backward", SquaredReluBackward},
    {"sum_rows", SumRows},
    {"softmax_gradient", SoftmaxGradient},
    {"sum_squares", SumSquares},
    {"adamw", AdamW},
#elif defined(MAXMOE_RECURRENCE)
    {"recurrence_forward", RecurrenceForward},
    {"recurrence_backward", RecurrenceBackward},
#elif defined(MAXMOE_SPARSE)
    {"sparse_forward", SparseForward},
    {"sparse_backward", SparseBackward},
    {"index_forward", IndexForward},
    {"index_backward", IndexBackward},
    {"index_select", IndexSelect},
#endif
};

std::optional<Type> TypeOf(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::S32: return Type::kInt32;
    case ffi::F32: return Type::kFloat32;
    case ffi::BF16: return Type::kBfloat16;
    case ffi::F8E4M3FN: return Type::kFloat8E4M3;
    case ffi::F8E5M2: return Type::kFloat8E5M2;
    case ffi::S8: return Type::kInt8;
    // The generation engine's pools hold the bits of floats as integers.
    case ffi::U32: return Type::kFloat32;
    case ffi::U16: return Type::kBfloat16;
    default: return std::nullopt;
  }
}

ffi::Future Dispatch(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     std::string_view name, ffi::Span<const float> settings) {
  std::vector<Array> arrays(operands.size() + results.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    Buffer buffer = i < operands.size() ? *operands.get<Buffer>(i) : **results.get<Buffer>(i - operands.size());
    auto shape = buffer.dimensions();
    if (!TypeOf(buffer) || shape.size() > std::size(arrays[i].shape)) return Refuse("unsupported element type or rank");
    arrays[i] = {static_cast<char*>(buffer.untyped_data()), *TypeOf(buffer), int64_t(shape.size())};
    std::copy(shape.begin(), shape.end(), arrays[i].shape);
  }
  for (auto [known, kernel] : kKernels) {
    if (known != name) continue;
    Job job = kernel({arrays.data(), arrays.data() + operands.size(), settings.begin(), pool.num_threads()});
    if (!job.refusal.empty()) return Refuse(job.refusal);
    return ParallelFor(pool, job.count, job.multiply_adds, std::move(job.run));
  }
  return Refuse("no such kernel");
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_training, Dispatch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<ffi::Span<const float>>("settings"));
#pragma GCC visibility pop

}  // namespace maxmoe
