// What a deformable part model needs (Felzenszwalb et al., 2010): smaller images, their HOG
// features (section 6), and the distance transform (equation 8).
#pragma once

#include "geometry/scalar.h"

namespace roiserve {

struct Planes {
  float* values;  // [3, height, width]
  int height, width;

  ROISERVE_ANYWHERE float* row(int colour, int y) const {
    return values + (int64_t(colour) * height + y) * width;
  }
};

// Shrinks by at most a half, give or take a pixel, so that three taps are enough.
struct Shrinking {
  Planes from, to;
  bool by_area;  // otherwise bilinear, with no antialiasing

  struct Taps {
    int at[3];
    float weights[3];

    ROISERVE_ANYWHERE float blend(float first, float second, float third) const {
      return weights[0] * first + weights[1] * second + weights[2] * third;
    }
    ROISERVE_ANYWHERE float blend(const float* line) const {
      return blend(line[at[0]], line[at[1]], line[at[2]]);
    }
  };

  // Bilinear sampling is the mean over one old pixel's width.
  ROISERVE_ANYWHERE Taps taps(int index, int before, int after) const {
    const double step = double(before) / after, span = by_area ? step : 1;
    const double start = (index + 0.5) * step - span / 2;
    Taps taps;
    for (int tap = 0; tap < 3; ++tap) {
      const int pixel = int(start) + tap;
      const double end = tap == 2 ? start + span : lesser<double>(start + span, pixel + 1);
      taps.at[tap] = lesser(pixel, before - 1);
      taps.weights[tap] = float(greater(0., end - greater<double>(start, pixel)) / span);
    }
    return taps;
  }
};

struct Hog {
  static constexpr int kDirections = 18, kOrientations = 9;
  static constexpr int kDepth = 31;

  Planes image;
  int cell;
  int rows, columns;  // of features. Histograms have one more on each side, for the blocks
  float* features;    // [kDepth, rows, columns]

  // A pixel votes for the cells on either side of it.
  struct Vote {
    int first;  // from -1
    float second_share;
  };

  // Pixels from 1 up to this vote. Those past the image's edge repeat its last gradient.
  ROISERVE_ANYWHERE int end_of_votes(int cells) const { return (cells + 2) * cell - 1; }

  ROISERVE_ANYWHERE Vote vote(int pixel) const {
    const int doubled = 2 * pixel + 1 + cell;
    return {doubled / (2 * cell) - 1, float(doubled % (2 * cell)) / (2 * cell)};
  }

  // Its magnitude, in the colour where that is greatest. Free of branches, to be vectorised.
  ROISERVE_ANYWHERE float gradient(int y, int x, int& direction) const {
    float dx = 0, dy = 0, energy = 0;
    ROISERVE_UNROLL
    for (int colour = 0; colour < 3; ++colour) {
      const float* row = image.row(colour, y);
      const float across = row[x + 1] - row[x - 1];
      const float down = (row + image.width)[x] - (row - image.width)[x];
      const float own = across * across + down * down;
      dx = own > energy ? across : dx;
      dy = own > energy ? down : dy;
      energy = own > energy ? own : energy;
    }
    // The tangents of 10, 30, 50 and 70 degrees part the directions of one quadrant.
    const float run = std::fabs(dx), rise = std::fabs(dy);
    const int turn = (rise > 0.17632698f * run) + (rise > 0.57735027f * run) +
                     (rise > 1.19175359f * run) + (rise > 2.74747742f * run);
    const int downward = dx < 0 ? 9 - turn : turn;
    const int upward = dx > 0 ? (turn ? 18 - turn : 0) : 9 + turn;
    direction = dy < 0 ? upward : downward;
    return std::sqrt(energy);
  }

  // Of a histogram whose directions are `plane` apart. It ignores contrast.
  ROISERVE_ANYWHERE static float energy(const float* histogram, int64_t plane) {
    float sum = 0;
    ROISERVE_UNROLL
    for (int at = 0; at < kOrientations; ++at) {
      const float both = histogram[at * plane] + histogram[(at + kOrientations) * plane];
      sum += both * both;
    }
    return sum;
  }

  // `energies` start at the cell above and to the left, and their rows are `step` apart.
  ROISERVE_ANYWHERE void describe(const float* histogram, int64_t plane, const float* energies,
                                  int64_t step, int64_t index) const {
    const auto gain = [step](const float* corner) {
      return 1.f / std::sqrt(corner[0] + corner[1] + corner[step] + corner[step + 1] + 1e-4f);
    };
    const float gains[] = {gain(energies + step + 1), gain(energies + 1), gain(energies + step),
                           gain(energies)};
    const auto feature = [&](int at) -> float& {
      return features[at * (int64_t(rows) * columns) + index];
    };
    float textures[4] = {};
    ROISERVE_UNROLL
    for (int at = 0; at < kOrientations; ++at) {
      const float one = histogram[at * plane], other = histogram[(at + kOrientations) * plane];
      float ones = 0, others = 0, boths = 0;
      ROISERVE_UNROLL
      for (int block = 0; block < 4; ++block) {
        const float a = capped(one * gains[block]), b = capped(other * gains[block]);
        ones += a, others += b, boths += capped((one + other) * gains[block]);
        textures[block] += a + b;
      }
      feature(at) = 0.5f * ones, feature(at + kOrientations) = 0.5f * others;
      feature(at + kDirections) = 0.5f * boths;
    }
    ROISERVE_UNROLL
    for (int block = 0; block < 4; ++block) feature(kDepth - 4 + block) = 0.2357f * textures[block];
  }

  ROISERVE_ANYWHERE static float capped(float value) { return value < 0.2f ? value : 0.2f; }
};

// The distance transform of one level, only where its windows need it, and summed over the parts.
// A part gets its best response within `reach` of its anchor, less the cost of the move.
struct Placement {
  struct Part {
    const float* responses;
    const float* costs;  // of dx², dx, dy² and dy
    int64_t y, x;        // its anchor

    // `move` is from the anchor to the cell that is read, and dx is its opposite.
    ROISERVE_ANYWHERE float cost(bool vertical, int move) const {
      return costs[2 * vertical] * move * move - costs[2 * vertical + 1] * move;
    }
  };

  const float* responses;  // the level's corner in the first of [components * parts] maps
  int64_t map_step, row_step;
  int height, width;       // of the level. Its edges repeat
  const int64_t* anchors;  // [components, parts, 2]: y, x
  const float* costs;      // [components * parts, 4]
  int components, parts, stride, reach;
  int rows, columns;  // of windows, which are `stride` apart
  float* sums;        // [rows, columns] for each component
  int64_t component_step;

  ROISERVE_ANYWHERE Part part(int component, int number) const {
    const int64_t at = int64_t(component) * parts + number, far = int64_t(1) << 48;
    return {responses + at * map_step, costs + 4 * at, clamp(anchors[2 * at], -far, far),
            clamp(anchors[2 * at + 1], -far, far)};
  }

  ROISERVE_ANYWHERE const float* line(const Part& part, int row, int move) const {
    const int64_t y = part.y + int64_t(row) * stride + move;
    return part.responses + clamp<int64_t>(y, 0, height - 1) * row_step;
  }
};

}  // namespace roiserve
