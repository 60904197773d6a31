// The blocks of tiles that a thread transforms at once, so that they stay in its cache.
#pragma once

#include <cstdint>

#include "cpu/buffer.h"
#include "cpu/winograd_tiles.h"

namespace roiserve::cpu::winograd {

using Place = WinogradTiles::Place;
constexpr int kTile = WinogradTiles::kTile, kPatch = WinogradTiles::kPatch;
constexpr int kPoints = WinogradTiles::kPoints;
constexpr int kRun = 12;     // tiles are shared out in runs, which fill the registers
constexpr int kMaxRuns = 5;  // in a block
constexpr int kBlock = kRun * kMaxRuns;

// A thread's blocks are of equal size, since each one has to read all of the filters.
inline int64_t runs_per_block(int64_t runs) { return ceil_div(runs, ceil_div(runs, kMaxRuns)); }

// A block's values at every point: [kPoints, channels / Group, kBlock, Group].
template <class T, int Group>
class Block {
 public:
  // The extra group keeps the points from sharing the same sets of the cache.
  explicit Block(int64_t channels)
      : per_point_(channels * kBlock + Group),
        values_(buffer_.with_room_for(kPoints * per_point_)) {}

  T* at(int point, int tile, int64_t channel) const {
    const int64_t group = channel / Group;
    return values_ + point * per_point_ + (group * kBlock + tile) * Group + channel % Group;
  }

 private:
  Buffer<T> buffer_;
  int64_t per_point_;
  T* values_;
};

}  // namespace roiserve::cpu::winograd
