// The sampler's packed experts as an XLA FFI handler.

#include "handler.h"
#include "packed.h"

namespace maxmoe {
namespace {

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

}  // namespace

#pragma GCC visibility push(default)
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
#pragma GCC visibility pop

}  // namespace maxmoe
