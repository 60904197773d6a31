// How a bin's cells become one value. `V` and `I` are a value and an index, or vectors of them.
#pragma once

#include <cfloat>

#include "geometry/scalar.h"

namespace roiserve {

struct Sum {
  static constexpr bool kLocates = false;
  static constexpr float kStart = 0;

  template <class V, class I, class T>
  ROISERVE_ANYWHERE static void take(V& result, I&, const V& values, T weight, int64_t) {
    result += weight * values;
  }
};

// NaN never wins, and the first cell wins a tie.
struct Max {
  static constexpr bool kLocates = false;
  static constexpr float kStart = -FLT_MAX;  // at any precision, as in Caffe

  template <class V, class I, class T>
  ROISERVE_ANYWHERE static void take(V& result, I&, const V& values, T, int64_t) {
    result = values > result ? values : result;
  }
};

struct ArgMax : Max {
  static constexpr bool kLocates = true;

  template <class V, class I, class T>
  ROISERVE_ANYWHERE static void take(V& result, I& where, const V& values, T weight, int64_t cell) {
    where = values > result ? I{} + int32_t(cell) : where;
    Max::take(result, where, values, weight, cell);
  }
};

}  // namespace roiserve
