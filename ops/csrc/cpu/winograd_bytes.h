// A 3 by 3 convolution from bytes to bytes, by Winograd's F(4x4, 3x3) in 16-bit integers. Their
// products cost twice those of bytes, and it needs a quarter as many.
#pragma once

#include <cstdint>

#include "cpu/threads.h"
#include "cpu/winograd_tiles.h"

namespace roiserve::cpu {

struct WinogradBytes {
  static constexpr int kGroup = 32;  // channels that are stored together

  const uint8_t* input;    // [images, height, width, inputs], with `inputs` a multiple of kGroup
  const int16_t* filters;  // transformed: [outputs / kGroup, kPoints, inputs / 2, kGroup, 2]
  const float* scales;     // of the filters: [kPoints, outputs]
  const float* shifts;     // [outputs]: the bias in the output's units, with its zero point
  uint8_t* output;         // [images, height, width, outputs]
  int input_zero_point;
  float gain;    // the input's scale over the output's
  float lowest;  // the least byte to give, which for a ReLU is the output's zero point
  int64_t inputs, outputs;
  WinogradTiles tiles;
};

// No sum may pass 32 bits, which is for the filters' scales to ensure.
void compute(const Threads& threads, const WinogradBytes& convolution);

}  // namespace roiserve::cpu
