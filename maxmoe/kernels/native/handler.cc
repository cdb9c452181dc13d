// The kernels as XLA FFI handlers, run on XLA's own thread pool.

#include <atomic>
#include <functional>
#include <optional>

#include "attention.h"
#include "grouped.h"
#include "packed.h"
#include "xla/ffi/api/ffi.h"

namespace maxmoe {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// Below this many multiply-adds for each thread, waking another costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 20;
// With one row, the time goes to reading each weight, which takes as long as this many.
constexpr int64_t kFewestRowsOfWork = 4;

std::optional<Type> TypeOf(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Type::kFloat32;
    case ffi::BF16: return Type::kBfloat16;
    case ffi::F8E4M3FN: return Type::kFloat8E4M3;
    case ffi::F8E5M2: return Type::kFloat8E5M2;
    case ffi::S8: return Type::kInt8;
    default: return std::nullopt;
  }
}

template <class... Buffers>
bool AreSupported(const Buffers&... buffers) {
  return (TypeOf(buffers) && ...);
}

Matrix AsMatrix(const Buffer& buffer) {
  auto shape = buffer.dimensions();
  return {static_cast<char*>(buffer.untyped_data()), *TypeOf(buffer), shape[shape.size() - 2], shape.back(),
          shape.back()};
}

Heads AsHeads(const Buffer& buffer) {
  auto shape = buffer.dimensions();
  return {static_cast<char*>(buffer.untyped_data()), *TypeOf(buffer), shape[1], shape[2], shape[3]};
}

ffi::Future Refuse(std::string reason) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(ffi::Error::InvalidArgument(std::move(reason)));
  return future;
}

// Threads take indices from one counter, and whichever finishes the last one fulfils the promise.
// No thread waits for another, so devices that share the pool cannot deadlock it.
ffi::Future ParallelFor(ffi::ThreadPool pool, int64_t count, int64_t multiply_adds, std::function<void(int64_t)> body) {
  struct Work {
    std::function<void(int64_t)> body;
    std::atomic<int64_t> next{0}, finished{0};
    ffi::Promise done;
  };
  auto work = std::make_shared<Work>();
  work->body = std::move(body);
  ffi::Future future(work->done);
  if (count == 0) work->done.SetAvailable();
  auto drain = [work, count] {
    for (int64_t index; (index = work->next++) < count;) {
      work->body(index);
      if (++work->finished == count) work->done.SetAvailable();
    }
  };
  int64_t threads = std::min({pool.num_threads(), count, multiply_adds / kWorkPerThread});
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule([drain] { drain(); });
  drain();
  return future;
}

ffi::Future GroupedMatmul(ffi::ThreadPool pool, Buffer first_buffer, Buffer second, ffi::BufferR1<ffi::S32> group_sizes,
                          Result result_buffer, int32_t product) {
  if (!AreSupported(first_buffer, second, *result_buffer)) return Refuse("unsupported element type");
  Matrix first = AsMatrix(first_buffer), result = AsMatrix(*result_buffer);
  const int32_t* sizes = group_sizes.typed_data();
  int64_t groups = group_sizes.element_count(), rows = 0;
  for (int64_t group = 0; group < groups; ++group) {
    rows += sizes[group];
    if (sizes[group] < 0 || rows > first.rows) {
      return Refuse("group_sizes must not be negative, nor sum to more than the " + std::to_string(first.rows) +
                    " rows");
    }
  }
  auto tasks = Plan(static_cast<Product>(product), first, AsMatrix(second), result, sizes, groups, pool.num_threads());
  int64_t count = tasks.size();
  return ParallelFor(pool, count, std::max(rows, kFewestRowsOfWork) * first.columns * result.columns,
                     [tasks = std::move(tasks)](int64_t index) { Run(tasks[index]); });
}

ffi::Future PackedMatmul(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> rows, Buffer values, Buffer scales,
                         ffi::BufferR1<ffi::F32> matrix_scales, ffi::BufferR2<ffi::F32> biases,
                         ffi::BufferR1<ffi::S32> group_sizes, ffi::ResultBufferR2<ffi::F32> results,
                         ffi::Span<const int32_t> format, ffi::Span<const float> swiglu) {
  auto row_bytes = [](const Buffer& buffer) {
    return buffer.dimensions()[2] * int64_t(ffi::ByteWidth(buffer.element_type()));
  };
  PackedProduct product{rows.typed_data(),
                        static_cast<uint8_t*>(values.untyped_data()),
                        static_cast<uint8_t*>(scales.untyped_data()),
                        matrix_scales.element_count() ? matrix_scales.typed_data() : nullptr,
                        biases.element_count() ? biases.typed_data() : nullptr,
                        results->typed_data(),
                        rows.dimensions()[1],
                        values.dimensions()[1],
                        row_bytes(values),
                        scales.dimensions()[1],
                        row_bytes(scales),
                        Element{format[0]},
                        Scale{format[1]},
                        format[2],
                        format[3],
                        values.dimensions()[1] != results->dimensions()[1],
                        {swiglu[0], swiglu[1], swiglu[2]}};
  std::vector<PackedTask> tasks;
  int64_t done = 0, columns = product.Columns();
  for (int64_t group = 0; group < int64_t(group_sizes.element_count()); ++group) {
    int64_t size = group_sizes.typed_data()[group];
    if (size < 0 || done + size > rows.dimensions()[0]) return Refuse("the group sizes do not fit the rows");
    for (int64_t column = 0; size && column < columns; column += kPackedTaskColumns)
      tasks.push_back({group, done, size, column});
    done += size;
  }
  std::fill(product.results + done * columns, product.results + results->element_count(), 0.0f);
  int64_t count = tasks.size();
  return ParallelFor(pool, count, kFewestRowsOfWork * done * product.depth * product.outputs,
                     [product, tasks = std::move(tasks)](int64_t index) { RunPacked(product, tasks[index]); });
}

ffi::Future AttentionForward(ffi::ThreadPool pool, Buffer query, Buffer key, Buffer value,
                             ffi::BufferR3<ffi::S32> ranges, Result out, Result log_sums, float soft_cap) {
  if (!AreSupported(query, key, value)) return Refuse("unsupported element type");
  Attention attention{AsHeads(query), AsHeads(key), AsHeads(value), ranges.typed_data(), soft_cap};
  int64_t heads = attention.query.heads, blocks = CeilDiv(attention.query.length, kQueryBlock);
  return ParallelFor(pool, query.dimensions()[0] * heads * blocks, query.element_count() * attention.key.length,
                     [=, out = AsHeads(*out), log_sums = AsHeads(*log_sums)](int64_t index) {
                       AttendForward(attention, out, log_sums, index / blocks / heads, index / blocks % heads,
                                     index % blocks * kQueryBlock);
                     });
}

ffi::Future AttentionBackward(ffi::ThreadPool pool, Buffer query, Buffer key, Buffer value,
                              ffi::BufferR3<ffi::S32> ranges, Buffer dout, Buffer log_sums, Buffer offsets,
                              Result dquery, Result dkey, Result dvalue, float soft_cap) {
  if (!AreSupported(query, key, value, dout)) return Refuse("unsupported element type");
  Attention attention{AsHeads(query), AsHeads(key), AsHeads(value), ranges.typed_data(), soft_cap};
  AttentionGradients gradients{AsHeads(dout),    AsHeads(log_sums), AsHeads(offsets),
                               AsHeads(*dquery), AsHeads(*dkey),    AsHeads(*dvalue)};
  int64_t heads = attention.key.heads;
  return ParallelFor(pool, query.dimensions()[0] * heads, query.element_count() * attention.key.length,
                     [=](int64_t index) { AttendBackward(attention, gradients, index / heads, index % heads); });
}

auto BindAttention() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<ffi::BufferR3<ffi::S32>>();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_grouped_matmul, GroupedMatmul,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Buffer>().Arg<Buffer>()
                                  .Arg<ffi::BufferR1<ffi::S32>>().Ret<Buffer>().Attr<int32_t>("product"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_packed_matmul, PackedMatmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("format")
                                  .Attr<ffi::Span<const float>>("swiglu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_attention_forward, AttentionForward,
                              BindAttention().Ret<Buffer>().Ret<Buffer>().Attr<float>("soft_cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_attention_backward, AttentionBackward,
                              BindAttention().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
                                  .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Attr<float>("soft_cap"));
#pragma GCC visibility pop

}  // namespace maxmoe
