// Deformable convolution (Dai et al., 2017, equation 2), and its modulated form (Zhu et al., 2019,
// equation 1): which cells each tap of the kernel reads, and with what weights.
#pragma once

#include "geometry/pooling.h"

namespace roiserve {

// The four cells around a point. One that is off the map has the index -1, and counts as a zero.
struct Corners {
  int cells[4] = {-1, -1, -1, -1};  // y * width + x
  float weights[4] = {};
};

struct DeformConv {
  const float* input;   // [images, inputs, input_cells]
  const float* offset;  // [images, offset_groups * taps * 2, output_cells], y before x
  const float* mask;    // [images, offset_groups * taps, output_cells], or null
  const float* weight;  // [outputs, inputs / groups, kernel]
  const float* bias;    // [outputs]
  float* output;        // [images, outputs, output_cells]
  bool channels_last;   // the layout of all but the weight
  bool weight_channels_last;
  int64_t images, inputs, outputs, groups, offset_groups;
  Extent input_cells, output_cells, kernel, stride, padding, dilation;

  ROISERVE_ANYWHERE int taps() const { return kernel.y * kernel.x; }

  // Where a value lies in a tensor that has `channels` values for each output cell.
  ROISERVE_ANYWHERE int64_t index(int64_t channels, int64_t image, int64_t channel,
                                  int cell) const {
    return channels_last ? (image * output_cells.area() + cell) * channels + channel
                         : (image * channels + channel) * output_cells.area() + cell;
  }

  // What one tap reads for the output cell (y, x). An offset that is not finite reads nothing.
  ROISERVE_ANYWHERE Corners corners_of(int64_t image, int64_t offset_group, int tap, int y,
                                       int x) const {
    const int64_t channels = offset_groups * taps(), channel = offset_group * taps() + tap;
    const int cell = y * output_cells.x + x;
    const float row = float(int64_t(y) * stride.y - padding.y + tap / kernel.x * dilation.y) +
                      offset[index(2 * channels, image, 2 * channel, cell)];
    const float column = float(int64_t(x) * stride.x - padding.x + tap % kernel.x * dilation.x) +
                         offset[index(2 * channels, image, 2 * channel + 1, cell)];
    Corners corners;
    if (!(row > -1 && row < float(input_cells.y) && column > -1 && column < float(input_cells.x))) {
      return corners;
    }
    const float gain = mask ? mask[index(channels, image, channel, cell)] : 1;
    const float top = std::floor(row), left = std::floor(column);
    const float by_row[2] = {gain * (1 - (row - top)), gain * (row - top)};
    const float by_column[2] = {1 - (column - left), column - left};
    ROISERVE_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const int at_y = int(top) + corner / 2, at_x = int(left) + corner % 2;
      const bool inside = at_y >= 0 && at_y < input_cells.y && at_x >= 0 && at_x < input_cells.x;
      corners.cells[corner] = inside ? at_y * input_cells.x + at_x : -1;
      corners.weights[corner] = by_row[corner / 2] * by_column[corner % 2];
    }
    return corners;
  }
};

}  // namespace roiserve
