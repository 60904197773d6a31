// In neither memory layout are the channels that one bin reads next to each other. So the maps are
// cut into tiles, each a few groups and output channels of one image, and a tile is copied to a
// buffer that stays in cache, as [group][cell][channel]. There a bin's channels are one vector.
#pragma once

#include <algorithm>

#include "cpu/transpose.h"
#include "geometry/pooling.h"

namespace roiserve::cpu {

struct Tile {
  int64_t image, first_group, groups, first_channel, channels;
};

class Tiling {
 public:
  static constexpr int kWidthStep = 8, kMaxWidth = 32;

  explicit Tiling(const PoolingShape& shape) : shape_(shape) {
    // With channels last, neighbouring groups share a cache line, so they share a tile.
    groups_ = shape.channels_last ? std::min<int64_t>(16, shape.groups.area()) : 1;
    const int64_t blocks = ceil_div(shape.depth, shape.channels_last ? kWidthStep : kMaxWidth);
    width_ = int(ceil_div(shape.depth, blocks * kWidthStep) * kWidthStep);
  }

  // Channels a cell in the buffer; those past a tile's own are padding.
  int width() const { return width_; }
  // The extra line keeps the groups' slabs from falling on the same cache sets.
  int64_t slab_size() const { return shape_.cells.area() * width_ + 16; }
  int64_t buffer_size() const { return groups_ * slab_size(); }
  int64_t count() const { return shape_.images * channel_blocks() * group_blocks(); }

  Tile operator[](int64_t index) const {
    // Threads take runs of tiles. Runs of groups balance them; runs of channels do not.
    const int64_t channel = index % channel_blocks() * width_;
    const int64_t group = index / channel_blocks() % group_blocks() * groups_;
    return {index / channel_blocks() / group_blocks(), group,
            std::min(groups_, shape_.groups.area() - group), channel,
            std::min<int64_t>(width_, shape_.depth - channel)};
  }

  template <class T>
  void read(const Tile& tile, const T* maps, T* buffer) const {
    for_each_block(tile, maps, [&](const Block& block) {
      transpose(maps + block.in_maps, block.maps_stride, buffer + block.in_buffer,
                block.buffer_stride, tile.channels, block.run);
    });
  }

  template <class T>
  void write(const Tile& tile, const T* buffer, T* maps) const {
    for_each_block(tile, maps, [&](const Block& block) {
      transpose(buffer + block.in_buffer, block.buffer_stride, maps + block.in_maps,
                block.maps_stride, block.run, tile.channels);
    });
  }

 private:
  // For each of a tile's channels, `run` values that are adjacent in the maps.
  struct Block {
    int64_t in_maps, maps_stride, in_buffer, buffer_stride, run;
  };

  int64_t channel_blocks() const { return ceil_div(shape_.depth, width_); }
  int64_t group_blocks() const { return ceil_div(shape_.groups.area(), groups_); }

  template <class T, class Visit>
  void for_each_block(const Tile& tile, const T* maps, Visit visit) const {
    const int64_t cells = shape_.cells.area(), groups = shape_.groups.area();
    const int64_t image = tile.image * shape_.image_size();
    const int64_t channel = tile.first_channel * groups + tile.first_group;
    // A tile's channels are far apart, which defeats the hardware's prefetching.
    const auto visit_and_prefetch = [&](const Block& block, int64_t ahead) {
      for (int64_t row = 0; row < tile.channels; ++row) {
        __builtin_prefetch(maps + block.in_maps + row * block.maps_stride + ahead);
      }
      visit(block);
    };
    if (shape_.channels_last) {
      for (int64_t cell = 0; cell < cells; ++cell) {
        const int64_t at = image + cell * shape_.channels() + channel;
        const int64_t ahead = std::min<int64_t>(6, cells - 1 - cell) * shape_.channels();
        visit_and_prefetch({at, groups, cell * width_, slab_size(), tile.groups},
                           ahead + tile.groups - 1);
      }
    } else {
      constexpr int64_t kRun = 16;
      for (int64_t cell = 0; cell < cells; cell += kRun) {
        const int64_t at = image + channel * cells + cell;
        visit_and_prefetch(
            {at, groups * cells, cell * width_, width_, std::min(kRun, cells - cell)},
            std::min(4 * kRun, cells - 1 - cell));
      }
    }
  }

  PoolingShape shape_;
  int64_t groups_;
  int width_;
};

}  // namespace roiserve::cpu
