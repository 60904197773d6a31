#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "geometry/scalar.h"

namespace roiserve::cpu {

// Uninitialised memory that starts on a cache line, and grows when asked.
template <class T>
class Buffer {
 public:
  T* with_room_for(int64_t count) {
    if (count <= capacity_) return values_.get();
    // Bins read a large buffer all over, and small pages would cost more than the cache misses.
    constexpr int64_t kHugePage = 2 << 20;
    const int64_t step = count * sizeof(T) < kHugePage / 2 ? 64 : kHugePage;
    const int64_t bytes = ceil_div(count * sizeof(T), step) * step;
    values_.reset(static_cast<T*>(std::aligned_alloc(step, bytes)));
    if (!values_) throw std::bad_alloc();
    if (step == kHugePage) madvise(values_.get(), bytes, MADV_HUGEPAGE);
    capacity_ = count;
    return values_.get();
  }

 private:
  struct Free {
    void operator()(T* values) const { std::free(values); }
  };
  std::unique_ptr<T, Free> values_;
  int64_t capacity_ = 0;
};

}  // namespace roiserve::cpu
