// Which cells of a feature map make up each bin of a box, and with what weights.
//
// Mean pooling is separable: a cell's weight is its row's times its column's. So a variant is a
// rule for one axis, `for_each_tap`, which calls `visit(cell, weight)` for the cells of one bin.
// The loops over boxes, bins and channels belong to the kernels.
#pragma once

#include "geometry/scalar.h"

namespace roiserve {

// One side of a box, and how it is divided.
template <class T>
struct Side {
  T low, high;  // in image pixels
  int bins;
  int cells;  // the map's extent along this axis
};

// R-FCN's pooling (Dai et al., 2016, equation 1): the mean of every cell that a bin touches.
struct WholeCells {
  double scale;

  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = std::round(side.low) * T(scale);
    const T end = (std::round(side.high) + 1) * T(scale);
    const T bin_size = greater(end - start, T(0.1)) / T(side.bins);
    const int first = to_index(std::floor(T(bin) * bin_size + start), side.cells);
    const int last = to_index(std::ceil(T(bin + 1) * bin_size + start), side.cells);
    if (first >= last) return;
    const T weight = 1 / T(last - first);
    for (int cell = first; cell < last; ++cell) visit(cell, weight);
  }
};

// Aligned pooling (He et al., 2017, section 3): the mean of evenly spaced bilinear samples.
struct AlignedSamples {
  // Bounds the work that one huge box can cause.
  static constexpr int kMaxSamples = 1024;

  double scale;
  int samples;  // a bin and axis; 0 or less means about one a cell

  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = side.low * T(scale) - T(0.5);
    const T end = side.high * T(scale) - T(0.5);
    const T bin_size = (end - start) / T(side.bins);
    const int count = samples > 0 ? samples : to_index(std::ceil(bin_size), kMaxSamples);
    for (int sample = 0; sample < count; ++sample) {
      const T point = start + T(bin) * bin_size + (T(sample) + T(0.5)) * bin_size / T(count);
      if (!(point >= -1 && point <= T(side.cells))) continue;  // counts, as a zero
      const int cell = to_index(point, side.cells - 1);
      const T beyond = cell < side.cells - 1 ? greater(point, T(0)) - T(cell) : T(0);
      visit(cell, (1 - beyond) / T(count));
      if (beyond > 0) visit(cell + 1, beyond / T(count));
    }
  }
};

struct Extent {
  int y, x;

  ROISERVE_ANYWHERE int64_t area() const { return int64_t(y) * x; }
};

// The shapes of one position-sensitive pooling. The maps have `depth * groups.area()` channels,
// and a bin's output channel d reads map channel `d * groups.area() + group_of(bin)`.
// The pooled tensor is [boxes, depth, bins.y, bins.x].
struct PoolingShape {
  int64_t images, boxes, depth;
  Extent cells, bins, groups;
  bool channels_last;  // the maps are [N, H, W, C] in memory, and otherwise [N, C, H, W]

  ROISERVE_ANYWHERE int64_t channels() const { return depth * groups.area(); }
  ROISERVE_ANYWHERE int64_t image_size() const { return channels() * cells.area(); }
  ROISERVE_ANYWHERE int64_t pooled_size() const { return boxes * depth * bins.area(); }

  ROISERVE_ANYWHERE int64_t group_of(int bin_y, int bin_x) const {
    return int64_t(bin_y) * groups.y / bins.y * groups.x + int64_t(bin_x) * groups.x / bins.x;
  }
};

// A row of a [K, 5] box tensor, in image pixels.
template <class T>
struct Roi {
  T image, x1, y1, x2, y2;

  // A box that is not usable pools to zeros, and has no gradient.
  ROISERVE_ANYWHERE bool usable(const PoolingShape& shape) const {
    return image >= 0 && image < T(shape.images) && is_finite(x1) && is_finite(y1) &&
           is_finite(x2) && is_finite(y2);
  }
  ROISERVE_ANYWHERE Side<T> rows(const PoolingShape& shape) const {
    return {y1, y2, shape.bins.y, shape.cells.y};
  }
  ROISERVE_ANYWHERE Side<T> columns(const PoolingShape& shape) const {
    return {x1, x2, shape.bins.x, shape.cells.x};
  }
};

}  // namespace roiserve
