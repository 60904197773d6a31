// The CPU kernels. They own no threads, and their results do not depend on how many there are.
#pragma once

#include "cpu/threads.h"
#include "geometry/pooling.h"
#include "geometry/selection.h"

namespace roiserve::cpu {

template <class Rule, class T>
void pool(const Threads& threads, const Rule& rule, const PoolingShape& shape, const Roi<T>* rois,
          const T* maps, T* pooled);

// Overwrites all of `maps_grad`.
template <class Rule, class T>
void pool_backward(const Threads& threads, const Rule& rule, const PoolingShape& shape,
                   const Roi<T>* rois, const T* pooled_grad, T* maps_grad);

template <class Source>
void select(const Threads& threads, const Source& source,
            const Selection<typename Source::Scalar>& selection);

}  // namespace roiserve::cpu
