// The engine's packed products and its paged attention, as XLA FFI handlers.

#include <numeric>

#include "handler.h"
#include "packed.h"
#include "paged_attention.h"

#if defined(__AMX_BF16__)
#include "packed_amx.h"
#endif
#if defined(__AVX512BW__)
#include "packed_integers.h"
#elif defined(__AVX2__)
#include "packed_shorts.h"
#endif

namespace maxmoe {
namespace {

using Integers = ffi::BufferR1<ffi::S32>;

// Reading a weight from memory takes as long as this many multiply-adds, and so does reading a kept key or value.
constexpr int64_t kWorkOfARead = 16;

// The kernels round differently, so the choice must not depend on the number of rows.
const PackedKernel& KernelFor(const PackedProduct& product) {
#if defined(__AMX_BF16__)
  if (SuitsTiles(product)) return kOnTiles;
#endif
#if defined(__AVX512BW__)
  if (SuitsIntegers(product)) return kOnIntegers;
#elif defined(__AVX2__)
  if (SuitsShorts(product)) return kOnShorts;
#endif
  return kOnVectors;
}

ffi::Future PackedMatmul(ffi::ThreadPool pool, Buffer rows, Buffer values, Buffer scales,
                         ffi::BufferR1<ffi::F32> matrix_scales, ffi::BufferR2<ffi::F32> biases,
                         ffi::BufferR1<ffi::S32> group_sizes, ffi::ResultBufferR2<ffi::F32> results,
                         ffi::Span<const int32_t> format, ffi::Span<const float> gating) {
  auto row_bytes = [](const Buffer& buffer) {
    return buffer.dimensions()[2] * int64_t(ffi::ByteWidth(buffer.element_type()));
  };
  PackedProduct product{rows.untyped_data(),
                        rows.element_type() == ffi::BF16,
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
                        {gating[0], gating[1], gating[2], gating[3]}};
  const int32_t* sizes = group_sizes.typed_data();
  const int64_t groups = group_sizes.element_count(), threads = std::max<int64_t>(pool.num_threads(), 1);
  const PackedKernel kernel = KernelFor(product);
  auto lines_of = [&](int64_t size) { return size ? RoundUp(kernel.panel_bytes(product, size), 64) / 64 : 0; };
  int64_t done = 0, lines = 0, busy_groups = 0;
  for (int64_t group = 0; group < groups; ++group) {
    done += sizes[group];
    if (sizes[group] < 0 || done > rows.dimensions()[0]) return Refuse("the group sizes do not fit the rows");
    lines += lines_of(sizes[group]), busy_groups += sizes[group] > 0;
  }
  std::fill(product.results + done * product.Columns(), product.results + results->element_count(), 0.0f);

  std::shared_ptr<CacheLine[]> panels(new CacheLine[lines]);
  std::vector<PackedTask> tasks;
  CacheLine* panel = panels.get();
  for (int64_t group = 0, row = 0; group < groups; panel += lines_of(sizes[group]), row += sizes[group++]) {
    if (!sizes[group]) continue;
    kernel.lay_out(product, row, sizes[group], panel->bytes);
    product.AddTasks({group, row, sizes[group], 0, 0, panel->bytes}, --busy_groups, threads, tasks);
  }
  const int64_t count = tasks.size();
  return ParallelFor(pool, count, std::max(done, kWorkOfARead) * product.depth * product.outputs,
                     [kernel, product, panels, tasks = std::move(tasks)](int64_t index) {
                       kernel.run(product, tasks[index]);
                     });
}

// The pool holds the bits of float32 or of bfloat16. kernels/paged/interface.py describes the other operands.
ffi::Future AttendPaged(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> queries, Buffer pages, Integers counts,
                        Integers lengths, Integers starts, Integers table, ffi::BufferR1<ffi::F32> sinks,
                        ffi::ResultBufferR3<ffi::F32> results, int32_t value_start, int32_t window, float soft_cap) {
  const auto shape = pages.dimensions();
  const PagedAttention attention{queries.typed_data(),
                                 pages.untyped_data(),
                                 sinks.element_count() ? sinks.typed_data() : nullptr,
                                 results->typed_data(),
                                 queries.dimensions()[1],
                                 shape[1],
                                 shape[2],
                                 shape[3],
                                 queries.dimensions()[2],
                                 value_start,
                                 results->dimensions()[2],
                                 soft_cap};
  std::vector<PagedQuery> tokens;
  int64_t seen = 0;
  for (size_t text = 0; text < counts.element_count(); ++text) {
    const int64_t length = lengths.typed_data()[text];
    for (int64_t end = length - counts.typed_data()[text] + 1; end <= length; ++end) {
      const int64_t count = window ? std::min<int64_t>(window, end) : end;
      tokens.push_back({table.typed_data() + starts.typed_data()[text], end - count, count});
      seen += count;
    }
  }
  const int64_t count = tokens.size();
  if (count > queries.dimensions()[0]) return Refuse("the texts have more new tokens than there are queries");
  std::fill(attention.results + count * attention.heads * attention.value_size,
            attention.results + results->element_count(), 0.0f);
  const int64_t at_once = std::gcd<int64_t>(attention.heads / attention.key_heads, kMostHeadsAtOnce);
  const int64_t parts = attention.heads / at_once;
  const auto attend = ffi::ByteWidth(pages.element_type()) == 2 ? AttendToPagesFor<Bfloat16>(at_once)
                                                                : AttendToPagesFor<Float32>(at_once);
  // Neighbouring tasks are the same heads of neighbouring tokens, which read the same pages.
  return ParallelFor(pool, count * parts, 2 * kWorkOfARead * seen * parts * attention.width,
                     [=, tokens = std::move(tokens)](int64_t index) {
                       attend(attention, tokens[index % count], index % count, index / count * at_once);
                     });
}

// Leaves its result as the allocator gave it, so the system backs each page of it only once that is written.
ffi::Error Allocate(Result) { return ffi::Error::Success(); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_packed_matmul, PackedMatmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("format")
                                  .Attr<ffi::Span<const float>>("gating"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_paged_attention, AttendPaged,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<Buffer>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int32_t>("value_start")
                                  .Attr<int32_t>("window")
                                  .Attr<float>("soft_cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxmoe_allocate, Allocate, ffi::Ffi::Bind().Ret<Buffer>());
#pragma GCC visibility pop

}  // namespace maxmoe
