// Scalar helpers for code that compiles for both the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ROISERVE_ANYWHERE __host__ __device__ __forceinline__
#define ROISERVE_UNROLL
#define ROISERVE_ROLLED_ON_CUDA _Pragma("unroll 1")
#else
#define ROISERVE_ANYWHERE inline
#define ROISERVE_UNROLL _Pragma("GCC unroll 16")
#define ROISERVE_ROLLED_ON_CUDA
#endif

namespace roiserve {

template <class T>
ROISERVE_ANYWHERE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ROISERVE_ANYWHERE T greater(T a, T b) {
  return a < b ? b : a;
}

// NaN stays NaN.
template <class T>
ROISERVE_ANYWHERE T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Converts to an integer in [0, limit]. NaN gives 0, where a bare cast would be undefined.
template <class T>
ROISERVE_ANYWHERE int to_index(T value, int limit) {
  return value > 0 ? (value < T(limit) ? int(value) : limit) : 0;
}

template <class T>
ROISERVE_ANYWHERE bool is_finite(T value) {
  return value - value == 0;
}

ROISERVE_ANYWHERE int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

// Removes and returns the fastest-moving coordinate of a flat index.
ROISERVE_ANYWHERE int64_t take(int64_t& index, int64_t size) {
  const int64_t coordinate = index % size;
  index /= size;
  return coordinate;
}

}  // namespace roiserve
