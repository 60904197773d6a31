// The channels that one bin reads are seldom next to each other in memory. So the maps are cut into
// tiles, each one group and a few output channels of one image and level, and a tile is copied to a
// buffer that stays in cache, as [cell][channel]. There a bin's channels are one vector.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/threads.h"
#include "cpu/transpose.h"
#include "geometry/pooling.h"

namespace roiserve::cpu {

constexpr int kWidthStep = 8, kMaxWidth = 32;

// A run of output channels, all of one class.
struct ChannelBlock {
  int64_t klass, first, count;
};

struct Tile {
  int64_t image;
  int level;
  int64_t group;
  ChannelBlock channels;
};

enum class Copy { kFromMaps, kToMaps };

template <class T>
class Tiling {
 public:
  explicit Tiling(const Pooling<T>& pooling)
      : pooling_(pooling), boxes_(pooling.images * pooling.level_count) {
    const int64_t depth = pooling.class_depth();
    width_ = int(ceil_div(depth, ceil_div(depth, kMaxWidth) * kWidthStep) * kWidthStep);
    for (int64_t klass = 0; klass < pooling.classes; ++klass) {
      for (int64_t first = 0; first < depth; first += width_) {
        blocks_.push_back({klass, klass * depth + first, std::min<int64_t>(width_, depth - first)});
      }
    }
    for (int64_t box = 0; box < pooling.boxes; ++box) {
      const Roi<T>& roi = pooling.rois[box];
      if (!pooling.usable(roi)) continue;
      boxes_[int64_t(roi.image) * pooling.level_count + pooling.level_of(roi)].push_back(box);
    }
  }

  // Channels a cell in a buffer; those past a tile's own are padding.
  int width() const { return width_; }
  int64_t count_an_image() const {
    return pooling_.level_count * blocks_.size() * pooling_.groups.area();
  }
  // The extra line keeps buffers that lie side by side from falling on the same cache sets.
  int64_t buffer_size(int level) const { return cells(level) * width_ + 16; }

  // Threads take runs of tiles, so what differs most in cost varies fastest.
  Tile operator[](int64_t index) const {
    const int level = int(take(index, pooling_.level_count));
    const ChannelBlock channels = blocks_[take(index, blocks_.size())];
    const int64_t group = take(index, pooling_.groups.area());
    return {index, level, group, channels};
  }

  const std::vector<int64_t>& boxes_of(const Tile& tile) const {
    return boxes_[tile.image * pooling_.level_count + tile.level];
  }

  // With channels last, each cache line of position-sensitive maps holds values of many tiles.
  // Those maps are copied an image at a time, in one pass. They have one level.
  bool interleaved() const { return pooling_.channels_last && pooling_.groups.area() > 1; }

  // `buffers` holds those of the image's tiles, in order.
  template <Copy Way>
  void copy_image(const Threads& threads, int64_t image, T* buffers) const {
    const int64_t groups = pooling_.groups.area(), group_stride = blocks_.size() * buffer_size(0);
    threads.for_each(cells(0), [&](int64_t cell) {
      T* in_maps = pooling_.levels[0].maps + (image * cells(0) + cell) * pooling_.channels();
      T* in_buffer = buffers + cell * width_;
      for (const ChannelBlock& block : blocks_) {
        if (Way == Copy::kFromMaps) {
          for (int64_t group = 0; group < groups; ++group)
            pad(in_buffer + group * group_stride, block);
        }
        copy_block<Way>(in_maps + block.first * groups, groups, in_buffer, group_stride,
                        block.count, groups);
        in_buffer += buffer_size(0);
      }
    });
  }

  // A tile's values are far apart, which defeats the hardware's prefetching.
  template <Copy Way>
  void copy(const Tile& tile, T* buffer) const {
    const int64_t area = cells(tile.level), channels = pooling_.channels();
    const int64_t count = tile.channels.count;
    T* image = pooling_.levels[tile.level].maps + tile.image * channels * area;
    if (Way == Copy::kFromMaps && count < width_) {
      for (int64_t cell = 0; cell < area; ++cell) pad(buffer + cell * width_, tile.channels);
    }
    if (pooling_.channels_last) {
      for (int64_t cell = 0; cell < area; ++cell) {
        T* in_maps = image + cell * channels + tile.channels.first;
        prefetch(in_maps + std::min<int64_t>(8, area - 1 - cell) * channels, count);
        if (Way == Copy::kFromMaps) std::copy_n(in_maps, count, buffer + cell * width_);
        if (Way == Copy::kToMaps) std::copy_n(buffer + cell * width_, count, in_maps);
      }
      return;
    }
    constexpr int64_t kRun = 16;
    const int64_t stride = pooling_.groups.area() * area;
    for (int64_t cell = 0; cell < area; cell += kRun) {
      T* in_maps = image + tile.channels.first * stride + tile.group * area + cell;
      const int64_t ahead = std::min(4 * kRun, area - 1 - cell);
      for (int64_t row = 0; row < count; ++row) __builtin_prefetch(in_maps + row * stride + ahead);
      copy_block<Way>(in_maps, stride, buffer + cell * width_, width_, count,
                      std::min(kRun, area - cell));
    }
  }

 private:
  int64_t cells(int level) const { return pooling_.levels[level].cells.area(); }

  // Whatever lay in the padding could be subnormal, and so very slow. Copy the channels after this.
  void pad(T* cell, const ChannelBlock& block) const {
    for (int64_t lane = block.count / kWidthStep * kWidthStep; lane < width_; lane += kWidthStep) {
      store(cell + lane, Vector<T, kWidthStep>{});
    }
  }

  // For each of some channels, `run` values that are adjacent in the maps.
  template <Copy Way>
  static void copy_block(T* in_maps, int64_t maps_stride, T* in_buffer, int64_t buffer_stride,
                         int64_t channels, int64_t run) {
    if (Way == Copy::kFromMaps)
      transpose(in_maps, maps_stride, in_buffer, buffer_stride, channels, run);
    if (Way == Copy::kToMaps)
      transpose(in_buffer, buffer_stride, in_maps, maps_stride, run, channels);
  }

  const Pooling<T>& pooling_;
  std::vector<std::vector<int64_t>> boxes_;  // by image and level
  std::vector<ChannelBlock> blocks_;
  int width_;
};

}  // namespace roiserve::cpu
