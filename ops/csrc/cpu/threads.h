// The host framework's thread pool. A pool of our own would fight it for the cores.
#pragma once

#include <cstdint>

namespace roiserve::cpu {

struct Threads {
  using Range = void (*)(int64_t begin, int64_t end, void* closure);

  // Covers [0, count) with calls of `range`, and throws if one of them did. It may be nested.
  void (*run)(const void* host, int64_t count, Range range, void* closure);
  const void* host = nullptr;

  template <class Body>
  void for_ranges(int64_t count, Body body) const {
    if (count <= 1) return body(0, count);  // leaves the threads to any loop inside
    run(
        host, count,
        [](int64_t begin, int64_t end, void* self) { (*static_cast<Body*>(self))(begin, end); },
        &body);
  }

  template <class Body>
  void for_each(int64_t count, Body body) const {
    for_ranges(count, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) body(index);
    });
  }
};

}  // namespace roiserve::cpu
