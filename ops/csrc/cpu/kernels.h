// The CPU kernels. They own no threads, and their results do not depend on how many there are.
#pragma once

#include "cpu/threads.h"
#include "geometry/deform_conv.h"
#include "geometry/grids.h"
#include "geometry/parts.h"
#include "geometry/pooling.h"
#include "geometry/resizing.h"
#include "geometry/selection.h"

namespace roiserve::cpu {

template <class T>
void pool(const Threads& threads, const AnyRule& rule, const Pooling<T>& pooling);

// Overwrites all of the maps. `RoundedCells` needs the argmax, and follows that.
template <class T>
void pool_backward(const Threads& threads, const AnyRule& rule, const Pooling<T>& pooling);

template <class Source>
void select(const Threads& threads, const Source& source,
            const Selection<typename Source::Scalar>& selection);

void soft_select(const Threads& threads, const GivenBoxes<float>& source,
                 const Selection<float>& selection, const ScoreDecay& decay);

void compute(const Threads& threads, const DeformConv& conv);
void compute(const Threads& threads, const Shrinking& shrinking);
void compute(const Threads& threads, const Hog& hog);
void compute(const Threads& threads, const Placement& level);

void resize(const Threads& threads, const AnyArithmetic& arithmetic,
            const Resizing<float>& resizing);

}  // namespace roiserve::cpu
