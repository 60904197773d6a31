// The channels that one bin reads are seldom next to each other in memory. So the maps are cut into
// tiles, each a few groups and output channels of one image and level, and a tile is copied to a
// buffer that stays in cache, as [group][cell][channel]. There a bin's channels are one vector.
#pragma once

#include <algorithm>
#include <vector>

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
  int64_t first_group, groups;
  ChannelBlock channels;
};

template <class T>
class Tiling {
 public:
  explicit Tiling(const Pooling<T>& pooling)
      : pooling_(pooling), boxes_(pooling.images * pooling.level_count) {
    // With channels last, neighbouring groups share a cache line, so they share a tile.
    groups_ = pooling.channels_last ? std::min<int64_t>(16, pooling.groups.area()) : 1;
    const int64_t blocks = ceil_div(pooling.class_depth(), groups_ > 1 ? kWidthStep : kMaxWidth);
    width_ = int(ceil_div(pooling.class_depth(), blocks * kWidthStep) * kWidthStep);
    for (int64_t box = 0; box < pooling.boxes; ++box) {
      const Roi<T>& roi = pooling.rois[box];
      if (!pooling.usable(roi)) continue;
      boxes_[int64_t(roi.image) * pooling.level_count + pooling.level_of(roi)].push_back(box);
    }
  }

  // Channels a cell in the buffer; those past a tile's own are padding.
  int width() const { return width_; }
  // The extra line keeps the groups' slabs from falling on the same cache sets.
  int64_t slab_size(const Tile& tile) const { return cells(tile) * width_ + 16; }
  int64_t channel_blocks() const { return pooling_.classes * blocks_a_class(); }
  int64_t count() const { return boxes_.size() * channel_blocks() * group_blocks(); }

  ChannelBlock channel_block(int64_t index) const {
    const int64_t klass = index / blocks_a_class(), in_class = index % blocks_a_class() * width_;
    return {klass, klass * pooling_.class_depth() + in_class,
            std::min<int64_t>(width_, pooling_.class_depth() - in_class)};
  }

  // Threads take runs of tiles, so what differs most in cost varies fastest.
  Tile operator[](int64_t index) const {
    const int level = int(take(index, pooling_.level_count));
    const ChannelBlock channels = channel_block(take(index, channel_blocks()));
    const int64_t group = take(index, group_blocks()) * groups_;
    return {index, level, group, std::min(groups_, pooling_.groups.area() - group), channels};
  }

  const std::vector<int64_t>& boxes_of(const Tile& tile) const {
    return boxes_[tile.image * pooling_.level_count + tile.level];
  }

  void read(const Tile& tile, T* buffer) const {
    for_each_block(tile, [&](const Block& block) {
      transpose(block.in_maps, block.maps_stride, buffer + block.in_buffer, block.buffer_stride,
                tile.channels.count, block.run);
    });
  }

  void write(const Tile& tile, const T* buffer) const {
    for_each_block(tile, [&](const Block& block) {
      transpose(buffer + block.in_buffer, block.buffer_stride, block.in_maps, block.maps_stride,
                block.run, tile.channels.count);
    });
  }

 private:
  // For each of a tile's channels, `run` values that are adjacent in the maps.
  struct Block {
    T* in_maps;
    int64_t maps_stride, in_buffer, buffer_stride, run;
  };

  int64_t cells(const Tile& tile) const { return pooling_.levels[tile.level].cells.area(); }
  int64_t blocks_a_class() const { return ceil_div(pooling_.class_depth(), width_); }
  int64_t group_blocks() const { return ceil_div(pooling_.groups.area(), groups_); }

  template <class Visit>
  void for_each_block(const Tile& tile, Visit visit) const {
    const int64_t area = cells(tile), groups = pooling_.groups.area();
    const int64_t channels = pooling_.channels();
    const int64_t channel = tile.channels.first * groups + tile.first_group;
    T* image = pooling_.levels[tile.level].maps + tile.image * channels * area;
    // A tile's values are far apart, which defeats the hardware's prefetching.
    const auto visit_and_prefetch = [&](const Block& block, int64_t ahead) {
      const int64_t step = block.maps_stride == 1 ? 64 / sizeof(T) : 1;
      for (int64_t row = 0; row < tile.channels.count; row += step) {
        __builtin_prefetch(block.in_maps + row * block.maps_stride + ahead);
      }
      visit(block);
    };
    if (pooling_.channels_last) {
      for (int64_t cell = 0; cell < area; ++cell) {
        const int64_t ahead = std::min<int64_t>(6, area - 1 - cell) * channels;
        visit_and_prefetch({image + cell * channels + channel, groups, cell * width_,
                            slab_size(tile), tile.groups},
                           ahead + tile.groups - 1);
      }
    } else {
      constexpr int64_t kRun = 16;
      for (int64_t cell = 0; cell < area; cell += kRun) {
        visit_and_prefetch({image + channel * area + cell, groups * area, cell * width_, width_,
                            std::min(kRun, area - cell)},
                           std::min(4 * kRun, area - 1 - cell));
      }
    }
  }

  const Pooling<T>& pooling_;
  std::vector<std::vector<int64_t>> boxes_;  // by image and level
  int64_t groups_;
  int width_;
};

}  // namespace roiserve::cpu
