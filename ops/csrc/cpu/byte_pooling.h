// Pooling from quantised maps to quantised bins, for a model that stays in 8 bits around it.
#pragma once

#include "cpu/threads.h"
#include "geometry/pooling.h"

namespace roiserve::cpu {

// A byte q stands for (q - zero_point) * scale.
struct BytePooling {
  Pooling<float> geometry;          // its maps and its result are not used
  const uint8_t* maps[kMaxLevels];  // [images, height, width, depth] for each level
  uint8_t* pooled;                  // [boxes, bins.y, bins.x, depth]
  int maps_zero_point, pooled_zero_point;
  float scale_ratio;  // of the maps' scale to the result's
};

void pool(const Threads& threads, const AnyRule& rule, const BytePooling& pooling);

}  // namespace roiserve::cpu
