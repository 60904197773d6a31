// Each thread takes a block of output cells. It samples a chunk of channels for the whole block,
// multiplies those by the weights while they are in the cache, and goes on to the next chunk.
//
// The product's vectors run along the cells, and each weight is broadcast. So the weights are read
// where they lie, with no packing, and a group of four channels fills the vectors as any other
// does.
#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/transpose.h"

namespace roiserve::cpu {
namespace {

constexpr int kChunk = 32;  // channels

// The indices from `begin` up to `end`.
struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One thread's work. Its unit is a panel: two vectors of one image's output cells.
template <int Lanes>
class Convolver {
 public:
  static constexpr int kPanel = 2 * Lanes;

  // `maps` is the input, channels-last.
  Convolver(const DeformConv& conv, const float* maps)
      : conv_(conv),
        maps_(maps),
        taps_(conv.taps()),
        group_inputs_(conv.inputs / conv.groups),
        group_outputs_(conv.outputs / conv.groups),
        zeros_(conv.inputs),
        points_(int64_t(kMaxPanels) * taps_ * kPanel),
        samples_(sample_buffer_.with_room_for(points_.size() * kChunk)),
        sums_(sum_buffer_.with_room_for(kMaxPanels * conv.outputs * kPanel)) {}

  static int64_t panels_an_image(const DeformConv& conv) {
    return ceil_div(conv.output_cells.area(), kPanel);
  }

  // The blocks are of equal size, since each one has to read all of the weights.
  void convolve(Range panels) {
    const int64_t step = ceil_div(panels.size(), ceil_div(panels.size(), kMaxPanels));
    for (int64_t first = panels.begin; first < panels.end; first += step) {
      convolve_block(first, int(std::min(step, panels.end - first)));
    }
  }

 private:
  static constexpr int kRows = Lanes == 16 ? 8 : 6;  // outputs whose sums fill the registers
  static constexpr int kMaxPanels = kRows;           // in a block: each prefetches for one output
  using V = Vector<float, Lanes>;

  struct Panel {
    int64_t image;
    int first_cell, cells;
  };

  // What one tap reads for one output cell: the channels of four cells, and their weights.
  struct Point {
    const float* channels[4];
    float weights[4];
  };

  Panel panel_at(int64_t index) const {
    const int64_t first = take(index, panels_an_image(conv_)) * kPanel;
    return {index, int(first), int(std::min<int64_t>(kPanel, conv_.output_cells.area() - first))};
  }

  // Each of these is kept for every `slot`, which is a panel's place in the block.
  Point* points_of(int slot, int tap) { return &points_[(int64_t(slot) * taps_ + tap) * kPanel]; }
  float* samples_of(int slot, int tap) const {  // [kChunk, kPanel]
    return samples_ + (int64_t(slot) * taps_ + tap) * kChunk * kPanel;
  }
  float* sums_of(int slot, int64_t output) const {
    return sums_ + (slot * conv_.outputs + output) * kPanel;
  }

  void convolve_block(int64_t first_panel, int slots) {
    for (int slot = 0; slot < slots; ++slot) {
      for (int64_t output = 0; output < conv_.outputs; ++output) {
        std::fill_n(sums_of(slot, output), kPanel, conv_.bias[output]);
      }
    }
    const int64_t sharing_offsets = conv_.inputs / conv_.offset_groups;
    for (int64_t offset_group = 0; offset_group < conv_.offset_groups; ++offset_group) {
      for (int slot = 0; slot < slots; ++slot) {
        find_points(panel_at(first_panel + slot), offset_group, slot);
      }
      const int64_t end = (offset_group + 1) * sharing_offsets;
      for (int64_t begin = end - sharing_offsets; begin < end; begin += kChunk) {
        const Range chunk{begin, std::min(begin + kChunk, end)};
        for (int slot = 0; slot < slots; ++slot) sample(chunk, slot);
        multiply(chunk, slots);
      }
    }
    for (int slot = 0; slot < slots; ++slot) write_sums(panel_at(first_panel + slot), slot);
  }

  void find_points(Panel panel, int64_t offset_group, int slot) {
    const float* image = maps_ + panel.image * conv_.input_cells.area() * conv_.inputs;
    for (int at = 0; at < kPanel; ++at) {
      const int cell = panel.first_cell + std::min(at, panel.cells - 1);  // spare lanes repeat one
      const int y = cell / conv_.output_cells.x, x = cell % conv_.output_cells.x;
      for (int tap = 0; tap < taps_; ++tap) {
        const Corners corners = conv_.corners_of(panel.image, offset_group, tap, y, x);
        Point& point = points_of(slot, tap)[at];
        for (int corner = 0; corner < 4; ++corner) {
          const int read = corners.cells[corner];
          point.channels[corner] = read < 0 ? zeros_.data() : image + read * conv_.inputs;
          point.weights[corner] = corners.weights[corner];
        }
      }
    }
  }

  template <class Values>
  static void interpolate(const Point& point, int64_t channel, float* to) {
    Values sum = {}, values;
    ROISERVE_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      load(values, point.channels[corner] + channel);
      sum += point.weights[corner] * values;
    }
    store(to, sum);
  }

  // Interpolates along the channels, which are adjacent in the maps, and transposes the result.
  void sample(Range chunk, int slot) {
    alignas(64) float by_cell[kPanel][kChunk];
    const auto sample_channels = [&](auto count) {
      for (int tap = 0; tap < taps_; ++tap) {
        for (int at = 0; at < kPanel; ++at) {
          const Point point = points_of(slot, tap)[at];
          int channel = 0;
          for (; channel + Lanes <= count; channel += Lanes) {
            interpolate<V>(point, chunk.begin + channel, &by_cell[at][channel]);
          }
          for (; channel < count; ++channel) {
            interpolate<float>(point, chunk.begin + channel, &by_cell[at][channel]);
          }
        }
        transpose(by_cell[0], kChunk, samples_of(slot, tap), kPanel, kPanel, count);
      }
    };
    // With a constant count, the loops unroll.
    if (chunk.size() == kChunk) return sample_channels(std::integral_constant<int, kChunk>{});
    sample_channels(int(chunk.size()));
  }

  // Adds a chunk's products to the sums of every group that has channels in it.
  void multiply(Range chunk, int slots) const {
    for (int64_t group = chunk.begin / group_inputs_; group * group_inputs_ < chunk.end; ++group) {
      const int64_t first = group * group_inputs_;
      const Range channels{std::max(chunk.begin, first),
                           std::min(chunk.end, first + group_inputs_)};
      for (Range outputs{group * group_outputs_, (group + 1) * group_outputs_}; outputs.size();) {
        const auto multiply_next = [&]<int Rows> {
          for (int slot = 0; slot < slots; ++slot) {
            multiply_rows<Rows>(slot, outputs.begin, channels.begin - first,
                                channels.begin - chunk.begin, int(channels.size()));
          }
          outputs.begin += Rows;
        };
        if (outputs.size() >= kRows && outputs.size() != kRows + 2) {  // 4 and 4 beat 6, 1 and 1
          multiply_next.template operator()<kRows>();
        } else if (outputs.size() >= 4) {
          multiply_next.template operator()<4>();
        } else {
          multiply_next.template operator()<1>();
        }
      }
    }
  }

  // Sums over every tap and `count` channels, for `Rows` outputs of one panel, in registers.
  // The first of the channels has one place in its group, and another in the chunk.
  template <int Rows>
  void multiply_rows(int slot, int64_t first_output, int64_t in_group, int64_t in_chunk,
                     int count) const {
    const int64_t output_step = group_inputs_ * taps_;
    const int64_t channel_step = conv_.weight_channels_last ? 1 : taps_;
    const int64_t tap_step = conv_.weight_channels_last ? group_inputs_ : 1;
    const int64_t upcoming = (Rows + slot) * output_step;
    float* const stored = sums_of(slot, first_output);
    V sums[Rows][2], left, right;
    ROISERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      load(sums[row][0], stored + row * kPanel);
      load(sums[row][1], stored + row * kPanel + Lanes);
    }
    for (int tap = 0; tap < taps_; ++tap) {
      const float* weights =
          conv_.weight + first_output * output_step + in_group * channel_step + tap * tap_step;
      const float* samples = samples_of(slot, tap) + in_chunk * kPanel;
#pragma GCC unroll 1
      for (const float* end = samples + count * kPanel; samples != end; samples += kPanel) {
        load(left, samples);
        load(right, samples + Lanes);
        __builtin_prefetch(weights + upcoming);
        ROISERVE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          sums[row][0] += weights[row * output_step] * left;
          sums[row][1] += weights[row * output_step] * right;
        }
        weights += channel_step;
      }
    }
    ROISERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store(stored + row * kPanel, sums[row][0]);
      store(stored + row * kPanel + Lanes, sums[row][1]);
    }
  }

  void write_sums(Panel panel, int slot) const {
    float* const to = conv_.output + conv_.index(conv_.outputs, panel.image, 0, panel.first_cell);
    if (conv_.channels_last) {
      return transpose(sums_of(slot, 0), kPanel, to, conv_.outputs, conv_.outputs, panel.cells);
    }
    for (int64_t output = 0; output < conv_.outputs; ++output) {
      std::copy_n(sums_of(slot, output), panel.cells, to + output * conv_.output_cells.area());
    }
  }

  const DeformConv conv_;
  const float* const maps_;
  const int taps_;
  const int64_t group_inputs_, group_outputs_;
  const std::vector<float> zeros_;  // stands in for the cells off the map
  std::vector<Point> points_;
  Buffer<float> sample_buffer_, sum_buffer_;
  float *const samples_, *const sums_;
};

const float* input_channels_last(const Threads& threads, const DeformConv& conv,
                                 Buffer<float>& buffer) {
  if (conv.channels_last) return conv.input;
  constexpr int64_t kRun = 64;  // cells
  const int64_t cells = conv.input_cells.area(), runs = ceil_div(cells, kRun);
  float* const maps = buffer.with_room_for(conv.images * cells * conv.inputs);
  threads.for_each(conv.images * runs, [&](int64_t index) {
    const int64_t first = take(index, runs) * kRun, image = index * cells * conv.inputs;
    transpose(conv.input + image + first, cells, maps + image + first * conv.inputs, conv.inputs,
              conv.inputs, std::min(kRun, cells - first));
  });
  return maps;
}

}  // namespace

void compute(const Threads& threads, const DeformConv& conv) {
  Buffer<float> buffer;
  const float* maps = input_channels_last(threads, conv, buffer);
  int64_t panels = 0;
  with_simd([&](auto bytes) { panels = Convolver<bytes / sizeof(float)>::panels_an_image(conv); });
  threads.for_ranges(conv.images * panels, [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    with_simd(
        [&](auto bytes) { Convolver<bytes / sizeof(float)>(conv, maps).convolve({begin, end}); });
  });
}

}  // namespace roiserve::cpu
