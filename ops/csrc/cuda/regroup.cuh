// Kernels want a level's maps as [image][cell][group][depth], so that neighbouring threads read, or
// add to, neighbouring addresses. Reading other layouts directly would use 4 bytes of each 32.
#pragma once

#include "cuda/launch.cuh"

namespace roiserve::cuda {

constexpr int kRegroupThreads = 256;

// Regrouping is a batch of transposes between `depth` and whichever axis is adjacent in the maps.
struct Regrouping {
  struct Dimension {
    int64_t size, in_maps, in_grouped;  // strides
  };
  Dimension adjacent, depth, other;
  int64_t images, image_size;

  template <class T>
  Regrouping(const Pooling<T>& pooling, const Level<T>& level)
      : images(pooling.images), image_size(pooling.channels() * level.cells.area()) {
    const int64_t cell_stride = pooling.channels_last ? pooling.channels() : 1;
    const int64_t channel_stride = pooling.channels_last ? 1 : level.cells.area();
    const Dimension cells{level.cells.area(), cell_stride, pooling.channels()};
    const Dimension groups{pooling.groups.area(), channel_stride, pooling.depth};
    depth = {pooling.depth, groups.size * channel_stride, 1};
    adjacent = pooling.channels_last ? groups : cells;
    other = pooling.channels_last ? cells : groups;
  }

  int64_t blocks() const {
    return images * other.size * ceil_div(depth.size, kWarp) * ceil_div(adjacent.size, kWarp);
  }
};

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
    for (int row = threadIdx.x / kWarp; row < kWarp; row += kRegroupThreads / kWarp) {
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

// `pooling`, with scratch memory in the place of maps that are not grouped already.
template <class T>
Pooling<T> with_grouped_maps(const Stream& stream, Pooling<T> pooling) {
  for (int index = 0; index < pooling.level_count && !pooling.is_grouped(); ++index) {
    Level<T>& level = pooling.levels[index];
    level.maps = stream.scratch<T>(pooling.images * pooling.channels() * level.cells.area());
  }
  return pooling;
}

template <bool ToGrouped, class T>
void copy_maps(const Stream& stream, const Pooling<T>& from, const Pooling<T>& to) {
  for (int index = 0; index < from.level_count && !from.is_grouped(); ++index) {
    const Regrouping axes(from, from.levels[index]);
    launch(regroup<ToGrouped, T>, stream, axes.blocks(), kRegroupThreads, axes,
           from.levels[index].maps, to.levels[index].maps);
  }
}

}  // namespace roiserve::cuda
