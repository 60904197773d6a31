#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace roiserve::cpu {

template <class T>
void transpose_4x4(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  using V = Vector<T, 4>;
  V a, b, c, d;
  load(a, from);
  load(b, from + from_stride);
  load(c, from + 2 * from_stride);
  load(d, from + 3 * from_stride);
  const V ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const V cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  store(to, V{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  store(to + to_stride, V{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  store(to + 2 * to_stride, V{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  store(to + 3 * to_stride, V{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

// to[column * to_stride + row] = from[row * from_stride + column]
template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      transpose_4x4(from + row * from_stride + column, from_stride, to + column * to_stride + row,
                    to_stride);
    }
  }
  for (int64_t column = whole_columns; column < columns; ++column) {
    for (int64_t row = 0; row < whole_rows; ++row) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
  for (int64_t row = whole_rows; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

}  // namespace roiserve::cpu
