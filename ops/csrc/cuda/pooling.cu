// Position-sensitive pooling.
//
// In neither memory layout are the channels that one bin reads next to each other, so reading the
// maps directly would use 4 bytes of each 32 fetched. One pass regroups them, channels last, as
// [image][cell][group][depth]. A warp then reads, or adds to, consecutive addresses.
#include "cuda/launch.cuh"

namespace roiserve::cuda {
namespace {

constexpr int kThreads = 256;

// Regrouping is a batch of transposes between `depth` and whichever axis is adjacent in the maps.
struct Regrouping {
  struct Axis {
    int64_t size, in_maps, in_grouped;  // strides
  };
  Axis adjacent, depth, other;
  int64_t image_size;

  explicit Regrouping(const PoolingShape& shape) : image_size(shape.image_size()) {
    const int64_t cell_stride = shape.channels_last ? shape.channels() : 1;
    const int64_t channel_stride = shape.channels_last ? 1 : shape.cells.area();
    const Axis cells{shape.cells.area(), cell_stride, shape.channels()};
    const Axis groups{shape.groups.area(), channel_stride, shape.depth};
    depth = {shape.depth, groups.size * channel_stride, 1};
    adjacent = shape.channels_last ? groups : cells;
    other = shape.channels_last ? cells : groups;
  }

  int64_t blocks(int64_t images) const {
    return images * other.size * ceil_div(depth.size, kWarp) * ceil_div(adjacent.size, kWarp);
  }
};

// Removes and returns the fastest-moving coordinate of a flat index.
__device__ int64_t take(int64_t& index, int64_t size) {
  const int64_t coordinate = index % size;
  index /= size;
  return coordinate;
}

// A block moves a 32 by 32 tile through shared memory, so that both sides are coalesced.
template <bool ToGrouped, class T>
__global__ void regroup(Regrouping axes, const T* __restrict__ from, T* __restrict__ to) {
  __shared__ T tile[kWarp][kWarp + 1];  // the extra column avoids bank conflicts
  int64_t index = blockIdx.x;
  const int64_t first_adjacent = take(index, ceil_div(axes.adjacent.size, kWarp)) * kWarp;
  const int64_t first_depth = take(index, ceil_div(axes.depth.size, kWarp)) * kWarp;
  const int64_t other = take(index, axes.other.size);
  const int64_t image = index * axes.image_size;

  const auto for_each_value = [&](bool in_maps, auto visit) {
    const int lane = threadIdx.x % kWarp;
    for (int row = threadIdx.x / kWarp; row < kWarp; row += kThreads / kWarp) {
      const int a = in_maps ? lane : row, d = in_maps ? row : lane;
      const int64_t adjacent = first_adjacent + a, depth = first_depth + d;
      if (adjacent >= axes.adjacent.size || depth >= axes.depth.size) continue;
      const int64_t at =
          in_maps ? other * axes.other.in_maps + depth * axes.depth.in_maps + adjacent
                  : other * axes.other.in_grouped + adjacent * axes.adjacent.in_grouped + depth;
      visit(tile[d][a], image + at);
    }
  };
  for_each_value(ToGrouped, [&](T& staged, int64_t at) { staged = from[at]; });
  __syncthreads();
  for_each_value(!ToGrouped, [&](T& staged, int64_t at) { to[at] = staged; });
}

// The pooled value that a thread stands for. Neighbouring threads take neighbouring channels.
struct Output {
  int64_t box, channel;
  int y, x;

  __device__ explicit Output(const PoolingShape& shape) {
    box = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    channel = take(box, shape.depth);
    x = int(take(box, shape.bins.x));
    y = int(take(box, shape.bins.y));
  }

  __device__ int64_t in_pooled(const PoolingShape& shape) const {
    return ((box * shape.depth + channel) * shape.bins.y + y) * shape.bins.x + x;
  }

  // Calls `visit(index in the grouped maps, weight)`.
  template <class Rule, class T, class Visit>
  __device__ void for_each_cell(const Rule& rule, const PoolingShape& shape, const Roi<T> roi,
                                Visit visit) const {
    if (!roi.usable(shape)) return;
    const int64_t origin =
        int64_t(roi.image) * shape.image_size() + shape.group_of(y, x) * shape.depth + channel;
    rule.for_each_tap(roi.rows(shape), y, [&](int row, T row_weight) {
      rule.for_each_tap(roi.columns(shape), x, [&](int column, T column_weight) {
        const int64_t cell = int64_t(row) * shape.cells.x + column;
        visit(origin + cell * shape.channels(), row_weight * column_weight);
      });
    });
  }
};

template <class Rule, class T>
__global__ void gather(Rule rule, PoolingShape shape, const Roi<T>* __restrict__ rois,
                       const T* __restrict__ grouped, T* __restrict__ pooled) {
  const Output output(shape);
  if (output.box >= shape.boxes) return;
  T sum = 0;
  output.for_each_cell(rule, shape, rois[output.box],
                       [&](int64_t at, T weight) { sum += weight * grouped[at]; });
  pooled[output.in_pooled(shape)] = sum;
}

template <class Rule, class T>
__global__ void scatter(Rule rule, PoolingShape shape, const Roi<T>* __restrict__ rois,
                        const T* __restrict__ pooled_grad, T* grouped_grad) {
  const Output output(shape);
  if (output.box >= shape.boxes) return;
  const T grad = pooled_grad[output.in_pooled(shape)];
  output.for_each_cell(rule, shape, rois[output.box],
                       [&](int64_t at, T weight) { atomicAdd(grouped_grad + at, weight * grad); });
}

}  // namespace

template <class Rule, class T>
void pool(const Stream& stream, const Rule& rule, const PoolingShape& shape, const Roi<T>* rois,
          const T* maps, T* pooled) {
  const Regrouping axes(shape);
  T* grouped = stream.scratch<T>(shape.images * shape.image_size());
  launch(regroup<true, T>, stream, axes.blocks(shape.images), kThreads, axes, maps, grouped);
  launch(gather<Rule, T>, stream, ceil_div(shape.pooled_size(), kThreads), kThreads, rule, shape,
         rois, grouped, pooled);
}

template <class Rule, class T>
void pool_backward(const Stream& stream, const Rule& rule, const PoolingShape& shape,
                   const Roi<T>* rois, const T* pooled_grad, T* maps_grad) {
  const Regrouping axes(shape);
  T* grouped = stream.scratch<T>(shape.images * shape.image_size());
  fill_with_zeros(stream, grouped, shape.images * shape.image_size());
  launch(scatter<Rule, T>, stream, ceil_div(shape.pooled_size(), kThreads), kThreads, rule, shape,
         rois, pooled_grad, grouped);
  launch(regroup<false, T>, stream, axes.blocks(shape.images), kThreads, axes, grouped, maps_grad);
}

#define INSTANTIATE(Rule, T)                                                                   \
  template void pool(const Stream&, const Rule&, const PoolingShape&, const Roi<T>*, const T*, \
                     T*);                                                                      \
  template void pool_backward(const Stream&, const Rule&, const PoolingShape&, const Roi<T>*,  \
                              const T*, T*);
INSTANTIATE(WholeCells, float)
INSTANTIATE(WholeCells, double)
INSTANTIATE(AlignedSamples, float)
INSTANTIATE(AlignedSamples, double)

}  // namespace roiserve::cuda
