// What every XLA FFI handler needs: a way to refuse, and XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "xla/ffi/api/ffi.h"

namespace maxmoe {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// Below this many multiply-adds for each thread, waking another costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 20;
// With one row, the time goes to reading each weight, which takes as long as this many.
constexpr int64_t kFewestRowsOfWork = 4;

inline ffi::Future Refuse(std::string reason) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(ffi::Error::InvalidArgument(std::move(reason)));
  return future;
}

// Threads take indices from one counter, and whichever finishes the last one fulfils the promise.
// No thread waits for another, so devices that share the pool cannot deadlock it.
inline ffi::Future ParallelFor(ffi::ThreadPool pool, int64_t count, int64_t multiply_adds,
                               std::function<void(int64_t)> body) {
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

}  // namespace maxmoe
