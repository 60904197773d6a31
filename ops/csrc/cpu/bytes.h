// For a model in 8 bits: quantising its maps, and pooling from quantised maps to quantised bins.
#pragma once

#include "cpu/threads.h"
#include "geometry/pooling.h"

namespace roiserve::cpu {

// A byte q stands for (q - zero_point) * scale.
struct Quantising {
  const float* values;
  uint8_t* bytes;
  int64_t count;
  float scale;
  int zero_point;
};

void compute(const Threads& threads, const Quantising& quantising);

struct BytePooling {
  Pooling<float> geometry;          // its maps and its result are not used
  const uint8_t* maps[kMaxLevels];  // [images, height, width, depth] for each level
  uint8_t* pooled;                  // [boxes, bins.y, bins.x, depth]
  int maps_zero_point, pooled_zero_point;
  float scale_ratio;  // of the maps' scale to the result's
};

void pool(const Threads& threads, const AnyRule& rule, const BytePooling& pooling);

}  // namespace roiserve::cpu
