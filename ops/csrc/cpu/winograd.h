// A 3 by 3 convolution in float32, by Winograd's F(4x4, 3x3).
#pragma once

#include <cstdint>

#include "cpu/threads.h"
#include "cpu/winograd_tiles.h"

namespace roiserve::cpu {

struct Winograd {
  static constexpr int kGroup = 16;  // channels that are stored together

  const float* input;    // [images, height, width, inputs], with `inputs` a multiple of kGroup
  const float* filters;  // transformed: [kPoints, outputs / kGroup, inputs, kGroup]
  const float* bias;     // [outputs], with `outputs` a multiple of twice kGroup
  float* output;         // [images, height, width, outputs]
  float slope;           // of the leaky ReLU below zero: 0 is a ReLU, and 1 is no activation
  int64_t inputs, outputs;
  WinogradTiles tiles;
};

void compute(const Threads& threads, const Winograd& convolution);

}  // namespace roiserve::cpu
