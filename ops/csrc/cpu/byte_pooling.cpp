// Each thread takes whole boxes. A quarter of the floats' bytes is read, so no order is worth a
// sort.
#include "cpu/byte_pooling.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"
#include "cpu/taps.h"

namespace roiserve::cpu {
namespace {

void pool_bin(const BytePooling& pooling, const uint8_t* image, int64_t columns,
              const BinTaps<float>& taps, float* sums, uint8_t* bin) {
  const int64_t depth = pooling.geometry.depth;
  std::fill_n(sums, depth, 0.f);
  float all_weights = 0;  // less than 1 where samples fall outside the map
  for (const Tap<float> row : taps.rows) {
    for (const Tap<float> column : taps.columns) {
      const uint8_t* const cell = image + (row.cell * columns + column.cell) * depth;
      const float weight = row.weight * column.weight * pooling.scale_ratio;
      all_weights += weight;
#pragma omp simd
      for (int64_t at = 0; at < depth; ++at) sums[at] += weight * float(cell[at]);
    }
  }
  const float shift = pooling.pooled_zero_point + 0.5f - all_weights * pooling.maps_zero_point;
#pragma omp simd
  for (int64_t at = 0; at < depth; ++at) bin[at] = uint8_t(clamp(sums[at] + shift, 0.f, 255.f));
}

}  // namespace

void pool(const Threads& threads, const AnyRule& rule, const BytePooling& pooling) {
  const Pooling<float>& geometry = pooling.geometry;
  const TapTable<float> taps(rule, geometry);
  const int64_t depth = geometry.depth, box_bytes = geometry.bins.area() * depth;
  threads.for_ranges(geometry.boxes, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(depth);
    std::vector<Tap<float>> spare;
    with_simd([&](auto) {
      for (int64_t box = begin; box < end; ++box) {
        const Roi<float>& roi = geometry.rois[box];
        uint8_t* bin = pooling.pooled + box * box_bytes;
        if (!geometry.usable(roi)) {
          std::fill_n(bin, box_bytes, uint8_t(pooling.pooled_zero_point));
          continue;
        }
        const int level = geometry.level_of(roi);
        const Extent cells = geometry.levels[level].cells;
        const uint8_t* image = pooling.maps[level] + int64_t(roi.image) * cells.area() * depth;
        for (int y = 0; y < geometry.bins.y; ++y) {
          for (int x = 0; x < geometry.bins.x; ++x, bin += depth) {
            pool_bin(pooling, image, cells.x, taps.of(box, 0, y, x, spare), sums.data(), bin);
          }
        }
      }
    });
  });
}

}  // namespace roiserve::cpu
