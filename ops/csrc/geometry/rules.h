// Which cells of a feature map make up each bin of a box, and with what weights.
//
// Every variant is separable: a cell's weight is its row's times its column's. So a variant is a
// rule for one axis, `for_each_tap`, which calls `visit(cell, weight)` for the cells of one bin.
// The loops over boxes, bins and channels belong to the kernels.
#pragma once

#include <variant>

#include "geometry/scalar.h"

namespace roiserve {

// Bounds the work that one huge box can cause.
constexpr int kMaxSamples = 1024;

enum class Axis { kNeither, kY, kX };

// One side of a box, and how it is divided.
template <class T>
struct Side {
  Axis axis;
  T low, high;  // in image pixels
  T scale;      // cells an image pixel
  T offset;     // what a deformable layer predicted for this bin
  int bins;
  int cells;  // the map's extent along this axis
};

// A point clamped to the map, as a cell and how far it lies towards the next one.
template <class T>
struct Between {
  int cell;
  T beyond;

  ROISERVE_ANYWHERE Between(T point, int cells) : cell(to_index(point, cells - 1)) {
    beyond = cell < cells - 1 ? greater(point, T(0)) - T(cell) : T(0);
  }

  template <class Visit>
  ROISERVE_ANYWHERE void interpolate(T weight, Visit& visit) const {
    visit(cell, (1 - beyond) * weight);
    if (beyond > 0) visit(cell + 1, beyond * weight);
  }
};

// Fast R-CNN's pooling (Girshick, 2015, section 2.1), as Caffe rounds it. The only rule whose
// cells are reduced by their maximum.
struct RoundedCells {
  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = std::round(side.low * side.scale), end = std::round(side.high * side.scale);
    const T bin_size = greater(end - start + 1, T(1)) / T(side.bins);
    const int first = to_index(std::floor(T(bin) * bin_size) + start, side.cells);
    const int last = to_index(std::ceil(T(bin + 1) * bin_size) + start, side.cells);
    for (int cell = first; cell < last; ++cell) visit(cell, T(1));
  }
};

// R-FCN's pooling (Dai et al., 2016, equation 1): the mean of every cell that a bin touches.
struct WholeCells {
  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = std::round(side.low) * side.scale;
    const T end = (std::round(side.high) + 1) * side.scale;
    const T bin_size = greater(end - start, T(0.1)) / T(side.bins);
    const int first = to_index(std::floor(T(bin) * bin_size + start), side.cells);
    const int last = to_index(std::ceil(T(bin + 1) * bin_size + start), side.cells);
    if (first >= last) return;
    const T weight = 1 / T(last - first);
    for (int cell = first; cell < last; ++cell) visit(cell, weight);
  }
};

// RoIAlign (He et al., 2017, section 3): the mean of evenly spaced bilinear samples. An offset of 1
// moves a bin by the box's side, as in mmcv's deformable pooling.
struct EvenSamples {
  int samples;   // a bin and axis; 0 or less means about one a cell
  bool aligned;  // otherwise half a cell off, and at least one cell wide, as in Detectron

  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T half = aligned ? T(0.5) : T(0);
    const T low = side.low * side.scale - half, size = side.high * side.scale - half - low;
    const T start = low + side.offset * size;
    const T bin_size = (aligned ? size : greater(size, T(1))) / T(side.bins);
    const int count = samples > 0 ? samples : to_index(std::ceil(bin_size), kMaxSamples);
    // Unrolled, this would leave the tuned kernel short of registers.
    ROISERVE_ROLLED_ON_CUDA
    for (int sample = 0; sample < count; ++sample) {
      const T point = start + T(bin) * bin_size + (T(sample) + T(0.5)) * bin_size / T(count);
      if (!(point >= -1 && point <= T(side.cells))) continue;  // counts, as a zero
      Between<T>(point, side.cells).interpolate(1 / T(count), visit);
    }
  }
};

// The align of the first PyTorch Faster R-CNNs: a grid of points from edge to edge of the box.
struct GridPoints {
  int window;  // a bin is the mean of this many neighbouring points

  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = side.low * side.scale;
    const T step = greater(side.high * side.scale - start + 1, T(0)) / T(side.bins + window - 2);
    for (int index = bin; index < bin + window; ++index) {
      const T point = T(index) * step + start;
      if (!(point >= 0 && point < T(side.cells))) continue;
      // Past the last cell, the line through the last two goes on.
      Between<T> between(lesser(point, T(side.cells - 2)), side.cells);
      if (side.cells > 1) between.beyond = point - T(between.cell);
      between.interpolate(1 / T(window), visit);
    }
  }
};

// Deformable pooling (Dai et al., 2017, section 2.2): R-FCN's bins, each moved by its offset.
struct ShiftedSamples {
  int samples;
  double trans_std;  // an offset of 1 moves a bin by this share of the box
  Axis derivative;   // pools the derivative by the offset along this axis, in place of the value

  template <class T, class Visit>
  ROISERVE_ANYWHERE void for_each_tap(const Side<T>& side, int bin, Visit&& visit) const {
    const T start = std::round(side.low) * side.scale - T(0.5);
    const T end = (std::round(side.high) + 1) * side.scale - T(0.5);
    const T size = greater(end - start, T(0.1));
    const T bin_size = size / T(side.bins), step = bin_size / T(samples);
    const T first = T(bin) * bin_size + start + side.offset * T(trans_std) * size;
    const auto inside = [&](T point) {
      return point >= T(-0.5) && point <= T(side.cells) - T(0.5);
    };

    int count = 0;
    for (int sample = 0; sample < samples; ++sample) count += inside(first + T(sample) * step);
    if (count == 0) return;
    const T weight = 1 / T(count);
    const T slope = weight * T(trans_std) * lesser(size, T(1e9));  // finite for any box
    for (int sample = 0; sample < samples; ++sample) {
      const T point = first + T(sample) * step;
      if (!inside(point)) continue;
      const Between<T> between(point, side.cells);
      if (side.axis != derivative) {
        between.interpolate(weight, visit);
      } else if (between.beyond > 0) {
        visit(between.cell, -slope);
        visit(between.cell + 1, slope);
      }
    }
  }
};

using AnyRule = std::variant<RoundedCells, WholeCells, EvenSamples, GridPoints, ShiftedSamples>;

}  // namespace roiserve
