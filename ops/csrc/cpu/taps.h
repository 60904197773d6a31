// Every bin's cells and weights, worked out once for all channels.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "geometry/pooling.h"

namespace roiserve::cpu {

template <class T>
struct Tap {
  int64_t offset;  // of a row or a column, in a tile's buffer
  T weight;
};

template <class T>
class TapTable {
 public:
  // `width` is the number of values that a cell takes in the buffer.
  template <class Rule>
  TapTable(const Rule& rule, const PoolingShape& shape, const Roi<T>* rois, int width)
      : bins_(shape.bins), boxes_by_image_(shape.images) {
    starts_.reserve(shape.boxes * (bins_.y + bins_.x) + 1);
    taps_.reserve(4 * starts_.capacity());
    for (int64_t box = 0; box < shape.boxes; ++box) {
      if (!rois[box].usable(shape)) {
        starts_.insert(starts_.end(), bins_.y + bins_.x, taps_.size());
        continue;
      }
      boxes_by_image_[int64_t(rois[box].image)].push_back(box);
      add(rule, rois[box].rows(shape), int64_t(shape.cells.x) * width);
      add(rule, rois[box].columns(shape), width);
    }
    starts_.push_back(taps_.size());
  }

  const std::vector<int64_t>& boxes_of(int64_t image) const { return boxes_by_image_[image]; }
  std::span<const Tap<T>> rows(int64_t box, int bin) const { return taps_of(box, bin); }
  std::span<const Tap<T>> columns(int64_t box, int bin) const {
    return taps_of(box, bins_.y + bin);
  }

 private:
  template <class Rule>
  void add(const Rule& rule, const Side<T>& side, int64_t stride) {
    for (int bin = 0; bin < side.bins; ++bin) {
      const size_t start = starts_.emplace_back(taps_.size());
      rule.for_each_tap(side, bin, [&](int cell, T weight) {
        // Neighbouring samples share cells. Merging them saves up to three reads in four.
        for (size_t at = taps_.size(); at > start && at + 2 > taps_.size(); --at) {
          if (taps_[at - 1].offset == cell * stride) {
            taps_[at - 1].weight += weight;
            return;
          }
        }
        taps_.push_back({cell * stride, weight});
      });
    }
  }

  std::span<const Tap<T>> taps_of(int64_t box, int slot) const {
    const size_t* start = &starts_[box * (bins_.y + bins_.x) + slot];
    return {taps_.data() + start[0], taps_.data() + start[1]};
  }

  Extent bins_;
  std::vector<std::vector<int64_t>> boxes_by_image_;
  std::vector<size_t> starts_;
  std::vector<Tap<T>> taps_;
};

}  // namespace roiserve::cpu
