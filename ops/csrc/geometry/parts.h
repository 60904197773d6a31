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
  static constexpr int kDepth = 32;  // 31 features and a zero, so that cells fill whole vectors

  Planes image;
  int cell;
  int rows, columns;  // of features. Histograms have one more on each side, for the blocks
  float* features;    // [rows, columns, kDepth]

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

  // Appends a histogram's orientations, which ignore contrast, and returns their energy.
  ROISERVE_ANYWHERE static float complete(float* histogram) {
    float energy = 0;
    for (int at = 0; at < kOrientations; ++at) {
      const float both = histogram[at] + histogram[at + kOrientations];
      histogram[kDirections + at] = both;
      energy += both * both;
    }
    return energy;
  }

  // `energy` is the cell's own, in a map whose rows are `step` apart.
  ROISERVE_ANYWHERE static void describe(const float* histogram, const float* energy, int64_t step,
                                         float* features) {
    const auto gain = [step](const float* corner) {
      return 1.f / std::sqrt(corner[0] + corner[1] + corner[step] + corner[step + 1] + 1e-4f);
    };
    const float gains[] = {gain(energy), gain(energy - step), gain(energy - 1),
                           gain(energy - step - 1)};
    float a = 0, b = 0, c = 0, d = 0;
    ROISERVE_SIMD(reduction(+ : a, b, c, d))
    for (int at = 0; at < kDepth; ++at) {
      const float value = histogram[at], textured = at < kDirections;
      const float first = lesser(value * gains[0], 0.2f), second = lesser(value * gains[1], 0.2f);
      const float third = lesser(value * gains[2], 0.2f), fourth = lesser(value * gains[3], 0.2f);
      features[at] = 0.5f * (first + second + third + fourth);
      a += first * textured, b += second * textured, c += third * textured, d += fourth * textured;
    }
    float* texture = features + kDirections + kOrientations;
    texture[0] = 0.2357f * a, texture[1] = 0.2357f * b;
    texture[2] = 0.2357f * c, texture[3] = 0.2357f * d;
  }
};

// Each cell gets the best score within `reach`, less the cost of the move.
struct DistanceTransform {
  const float* scores;  // [rows, columns, depth]
  const float* costs;   // [depth, 4]: of dx², dx, dy² and dy
  int rows, columns, depth, reach;
  float* best;

  // `move` is from the cell that is scored to the one that is read, and dx is its opposite.
  ROISERVE_ANYWHERE float cost(int channel, bool vertical, int move) const {
    const float* weights = costs + 4 * channel + 2 * vertical;
    return weights[0] * move * move - weights[1] * move;
  }
};

}  // namespace roiserve
