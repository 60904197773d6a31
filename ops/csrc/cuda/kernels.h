// The CUDA kernels' launchers. They queue work on the caller's stream and never wait for it.
// A failed launch throws `std::runtime_error`. This header needs no CUDA toolkit.
#pragma once

#include <functional>

#include "geometry/deform_conv.h"
#include "geometry/grids.h"
#include "geometry/parts.h"
#include "geometry/pooling.h"
#include "geometry/resizing.h"
#include "geometry/selection.h"

namespace roiserve::cuda {

struct Stream {
  int device;
  void* handle;
  // Device memory from the host framework, valid for the work that this call queues.
  std::function<void*(size_t bytes)> allocate;
  // Otherwise gradients are summed with atomics, and their last bits vary from run to run.
  bool deterministic = false;

  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

template <class T, class Stored>
void pool(const Stream& stream, const AnyRule& rule, const Pooling<T, Stored>& pooling);

// R-FCN's pooling and vote: writes the mean over each box's bins to `votes` [boxes, depth], and
// leaves `pooling.pooled` alone. The maps must be [image][cell][group][padded_depth] already.
template <class Stored>
void pool_and_vote(const Stream& stream, const AnyRule& rule, const Pooling<float, Stored>& pooling,
                   int padded_depth, float* votes);

// Overwrites all of the maps. `RoundedCells` needs the argmax, and follows that.
template <class T>
void pool_backward(const Stream& stream, const AnyRule& rule, const Pooling<T>& pooling);

template <class Source>
void select(const Stream& stream, const Source& source,
            const Selection<typename Source::Scalar>& selection);

void soft_select(const Stream& stream, const GivenBoxes<float>& source,
                 const Selection<float>& selection, const ScoreDecay& decay);

void compute(const Stream& stream, const DeformConv& conv);
void compute(const Stream& stream, const Shrinking& shrinking);
void compute(const Stream& stream, const Hog& hog);
void compute(const Stream& stream, const Placement& level);

template <class Stored>
void resize(const Stream& stream, const AnyArithmetic& arithmetic,
            const Resizing<Stored>& resizing);

// maps = leaky_relu(maps + bias, slope) + skip
template <class Stored>
struct Epilogue {
  Stored* maps;        // [cells, channels]
  const Stored* bias;  // [channels]
  const Stored* skip;  // like the maps, or null
  float slope;
  int64_t cells;
  int channels;
};

template <class Stored>
void finish_convolution(const Stream& stream, const Epilogue<Stored>& epilogue);

}  // namespace roiserve::cuda
