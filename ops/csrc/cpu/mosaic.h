// HOG features that are written straight into their place in a mosaic of levels.
#pragma once

#include "cpu/threads.h"
#include "geometry/parts.h"

namespace roiserve::cpu {

// `hog.features` is the level's first cell, in a mosaic [kDepth or more, rows, columns].
struct HogInMosaic {
  Hog hog;
  int rows, columns;
};

void compute(const Threads& threads, const HogInMosaic& level);

}  // namespace roiserve::cpu
