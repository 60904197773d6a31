// The innermost loops: one bin's cells, for `Width` channels held in registers.
#pragma once

#include <numeric>

#include "cpu/simd.h"
#include "cpu/taps.h"
#include "geometry/reductions.h"

namespace roiserve::cpu {

// A map in which a cell's channels are adjacent.
template <class T>
struct Slab {
  T* origin;
  int64_t columns, cell_stride;
};

template <class T, int Width, int RegisterBytes>
class BinLoops {
 public:
  // Writes `Width` results, and as many indices if the reduction has them.
  template <class Reduction>
  static void reduce(const Slab<T>& slab, const BinTaps<T>& taps, T* results, int32_t* indices) {
    const bool empty = taps.rows.empty() || taps.columns.empty();
    Values reduced[kVectors];
    Indices where[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      reduced[v] = Values{} + T(empty ? 0 : Reduction::kStart);
      where[v] = Indices{} - 1;
    }
    for_each_cell(slab, taps, [&](const T* channels, T weight, int64_t cell) {
      for (int v = 0; v < kVectors; ++v) {
        Values values;
        load(values, channels + v * kLanes);
        Reduction::take(reduced[v], where[v], values, weight, cell);
      }
    });
    for (int v = 0; v < kVectors; ++v) {
      store(results + v * kLanes, reduced[v]);
      if constexpr (Reduction::kLocates) {
        store(indices + v * kLanes, __builtin_convertvector(where[v], Vector<int32_t, kLanes>));
      }
    }
  }

  // Adds each cell's share of `Width` gradients to the slab.
  static void spread(const Slab<T>& slab, const BinTaps<T>& taps, const T* gradients) {
    Values whole[kVectors];
    for (int v = 0; v < kVectors; ++v) load(whole[v], gradients + v * kLanes);
    for_each_cell(slab, taps, [&](T* channels, T weight, int64_t) {
      for (int v = 0; v < kVectors; ++v) {
        Values values;
        load(values, channels + v * kLanes);
        store(channels + v * kLanes, values + weight * whole[v]);
      }
    });
  }

 private:
  static constexpr int kLanes = std::gcd(Width, RegisterBytes / int(sizeof(T)));
  static constexpr int kVectors = Width / kLanes;
  using Values = Vector<T, kLanes>;
  using Indices = Vector<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, kLanes>;

  template <class Visit>
  static void for_each_cell(const Slab<T> slab, const BinTaps<T> taps, Visit visit) {
    for (const Tap<T> row : taps.rows) {
      const int64_t first = row.cell * slab.columns;
      T* in_row = slab.origin + first * slab.cell_stride;
      for (const Tap<T> column : taps.columns) {
        visit(in_row + column.cell * slab.cell_stride, row.weight * column.weight,
              first + column.cell);
      }
    }
  }
};

}  // namespace roiserve::cpu
