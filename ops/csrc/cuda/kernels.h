// The CUDA kernels' launchers. They queue work on the caller's stream and never wait for it.
// A failed launch throws `std::runtime_error`. This header needs no CUDA toolkit.
#pragma once

#include <functional>

#include "geometry/pooling.h"
#include "geometry/selection.h"

namespace roiserve::cuda {

struct Stream {
  int device;
  void* handle;
  // Device memory from the host framework, valid for the work that this call queues.
  std::function<void*(size_t bytes)> allocate;

  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

template <class Rule, class T>
void pool(const Stream& stream, const Rule& rule, const PoolingShape& shape, const Roi<T>* rois,
          const T* maps, T* pooled);

// Overwrites all of `maps_grad`. It sums with atomics, so the last bits vary from run to run.
template <class Rule, class T>
void pool_backward(const Stream& stream, const Rule& rule, const PoolingShape& shape,
                   const Roi<T>* rois, const T* pooled_grad, T* maps_grad);

template <class Source>
void select(const Stream& stream, const Source& source,
            const Selection<typename Source::Scalar>& selection);

}  // namespace roiserve::cuda
