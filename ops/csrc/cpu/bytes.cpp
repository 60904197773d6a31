#include "cpu/bytes.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"
#include "cpu/taps.h"

namespace roiserve::cpu {
namespace {

// The cells that one bin reads.
struct Cells {
  std::vector<const uint8_t*> channels;
  std::vector<float> weights;
  float shift;  // takes off the maps' zero point, adds the result's, and rounds

  void find(const BytePooling& pooling, const uint8_t* image, int64_t columns,
            const BinTaps<float>& taps) {
    channels.clear(), weights.clear();
    shift = pooling.pooled_zero_point + 0.5f;
    for (const Tap<float> row : taps.rows) {
      for (const Tap<float> column : taps.columns) {
        channels.push_back(image + (row.cell * columns + column.cell) * pooling.geometry.depth);
        weights.push_back(row.weight * column.weight * pooling.scale_ratio);
        shift -= weights.back() * pooling.maps_zero_point;
      }
    }
  }
};

// A lane holds four neighbouring channels, each of which is shifted out and summed apart.
template <int Lanes>
void blend_vector(const Cells& cells, int64_t first, uint8_t* bin) {
  using Words = Vector<int32_t, Lanes>;
  using Floats = Vector<float, Lanes>;
  Floats sums[4];
  for (Floats& sum : sums) sum = Floats{} + cells.shift;
  for (size_t cell = 0; cell < cells.weights.size(); ++cell) {
    Words words;
    load(words, cells.channels[cell] + first);
    for (int byte = 0; byte < 4; ++byte) {
      sums[byte] += cells.weights[cell] * __builtin_convertvector(words >> 8 * byte & 255, Floats);
    }
  }
  Words packed = {};
  for (int byte = 0; byte < 4; ++byte) {
    const Floats capped = sums[byte] < 255 ? sums[byte] : Floats{} + 255;
    packed |= __builtin_convertvector(capped > 0 ? capped : Floats{}, Words) << 8 * byte;
  }
  store(bin + first, packed);
}

template <int Lanes>
void blend(const Cells& cells, int64_t depth, uint8_t* bin) {
  int64_t channel = 0;
  for (; channel + 4 * Lanes <= depth; channel += 4 * Lanes)
    blend_vector<Lanes>(cells, channel, bin);
  for (; channel < depth; ++channel) {
    float sum = cells.shift;
    for (size_t cell = 0; cell < cells.weights.size(); ++cell) {
      sum += cells.weights[cell] * cells.channels[cell][channel];
    }
    bin[channel] = uint8_t(clamp(sum, 0.f, 255.f));
  }
}

}  // namespace

void compute(const Threads& threads, const Quantising& quantising) {
  constexpr int64_t kBlock = 1 << 14;
  threads.for_ranges(ceil_div(quantising.count, kBlock), [&](int64_t begin, int64_t end) {
    with_simd([&](auto) {
      const float* const values = quantising.values;
      uint8_t* const bytes = quantising.bytes;
      const float gain = 1 / quantising.scale, shift = quantising.zero_point + 0.5f;
      const int64_t last = std::min(end * kBlock, quantising.count);
#pragma omp simd
      for (int64_t at = begin * kBlock; at < last; ++at) {
        const float shifted = values[at] * gain + shift;
        bytes[at] = uint8_t(int(shifted > 0 ? (shifted < 255 ? shifted : 255) : 0));
      }
    });
  });
}

// Each thread takes whole boxes, and writes their bins in the order of the next layer's input.
void pool(const Threads& threads, const AnyRule& rule, const BytePooling& pooling) {
  const Pooling<float>& geometry = pooling.geometry;
  const TapTable<float> taps(rule, geometry);
  const int64_t depth = geometry.depth, box_bytes = geometry.bins.area() * depth;
  threads.for_ranges(geometry.boxes, [&](int64_t begin, int64_t end) {
    Cells read;
    std::vector<Tap<float>> spare;
    with_simd([&](auto bytes) {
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
            read.find(pooling, image, cells.x, taps.of(box, 0, y, x, spare));
            blend<bytes / sizeof(float)>(read, depth, bin);
          }
        }
      }
    });
  });
}

}  // namespace roiserve::cpu
