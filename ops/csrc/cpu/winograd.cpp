// Each thread takes a block of tiles through three steps, so that the block stays in the cache. It
// transforms their inputs, multiplies by the filters at each of the 36 points, and transforms back.
#include "cpu/winograd.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"
#include "cpu/winograd_blocks.h"

namespace roiserve::cpu {
namespace {

using namespace winograd;
constexpr int kGroup = Winograd::kGroup;
using Transformed = Block<float, kGroup>;

// The polynomials are evaluated at zero, at plus and minus these two, and at infinity. That rounds
// less than the paper's 1 and 2 do.
constexpr float kNear = 0.70710678f, kFar = 1.41421356f;

// The paper's matrix B, transposed, times six inputs.
template <class V>
void to_points(const V (&in)[kPatch], V (&out)[kPatch]) {
  const V near_even = in[4] - 2 * in[2], near_odd = kNear * (in[3] - 2 * in[1]);
  const V far_even = in[4] - 0.5f * in[2], far_odd = kFar * (in[3] - 0.5f * in[1]);
  out[0] = in[0] - 2.5f * in[2] + in[4];
  out[1] = near_even + near_odd;
  out[2] = near_even - near_odd;
  out[3] = far_even + far_odd;
  out[4] = far_even - far_odd;
  out[5] = in[1] - 2.5f * in[3] + in[5];
}

// The paper's matrix A, transposed, times six points.
template <class V>
void from_points(const V (&in)[kPatch], V (&out)[kTile]) {
  const V near_even = in[1] + in[2], near_odd = kNear * (in[1] - in[2]);
  const V far_even = in[3] + in[4], far_odd = kFar * (in[3] - in[4]);
  out[0] = in[0] + near_even + far_even;
  out[1] = near_odd + far_odd;
  out[2] = 0.5f * near_even + 2 * far_even;
  out[3] = 0.5f * near_odd + 2 * far_odd + in[5];
}

template <int Lanes>
void transform_input(const Winograd& conv, Place place, const float* zeros, int tile,
                     const Transformed& points) {
  const float* cells[kPatch][kPatch];
  conv.tiles.find_patch(place, conv.input, conv.inputs, zeros, cells);
  for (int64_t channel = 0; channel < conv.inputs; channel += Lanes) {
    Vector<float, Lanes> line[kPatch], by_row[kPatch][kPatch], done[kPatch];
    for (int row = 0; row < kPatch; ++row) {
      for (int column = 0; column < kPatch; ++column)
        load(line[column], cells[row][column] + channel);
      to_points(line, by_row[row]);
    }
    for (int column = 0; column < kPatch; ++column) {
      for (int row = 0; row < kPatch; ++row) line[row] = by_row[row][column];
      to_points(line, done);
      for (int row = 0; row < kPatch; ++row)
        store(points.at(row * kPatch + column, tile, channel), done[row]);
    }
  }
}

// The filters that will be needed next. They come from far outside the cache, in the order in which
// they are stored, so they are fetched at an even pace while the present ones are in use.
struct Upcoming {
  const char* place;
  int64_t step;

  const char* next() { return place += step; }
};

// At one point, sums over all inputs for `Rows` tiles and two vectors of outputs, in registers.
template <int Lanes, int Rows>
void multiply(const Winograd& conv, int point, int first_tile, int64_t first_output,
              const Transformed& inputs, const Transformed& outputs, Upcoming& upcoming) {
  const auto filters_of = [&](int64_t output) {
    const int64_t group = (point * conv.outputs + output) / kGroup;
    return conv.filters + group * conv.inputs * kGroup + output % kGroup;
  };
  const float *left = filters_of(first_output), *right = filters_of(first_output + Lanes);
  Vector<float, Lanes> sums[Rows][2] = {}, left_filter, right_filter;
  for (int64_t first = 0; first < conv.inputs; first += kGroup) {
    const float* values = inputs.at(point, first_tile, first);
#pragma GCC unroll 1
    for (int channel = 0; channel < kGroup; ++channel, left += kGroup, right += kGroup) {
      load(left_filter, left);
      load(right_filter, right);
      __builtin_prefetch(upcoming.next(), 0, 2);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        sums[row][0] += values[row * kGroup + channel] * left_filter;
        sums[row][1] += values[row * kGroup + channel] * right_filter;
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    store(outputs.at(point, first_tile + row, first_output), sums[row][0]);
    store(outputs.at(point, first_tile + row, first_output + Lanes), sums[row][1]);
  }
}

template <int Lanes>
void transform_output(const Winograd& conv, Place place, int tile, const Transformed& points) {
  const int64_t rows = std::min<int64_t>(kTile, conv.tiles.height - place.y);
  const int64_t columns = std::min<int64_t>(kTile, conv.tiles.width - place.x);
  for (int64_t channel = 0; rows > 0 && channel < conv.outputs; channel += Lanes) {
    Vector<float, Lanes> line[kPatch], by_column[kPatch][kTile], done[kTile], bias;
    for (int column = 0; column < kPatch; ++column) {
      for (int row = 0; row < kPatch; ++row)
        load(line[row], points.at(row * kPatch + column, tile, channel));
      from_points(line, by_column[column]);
    }
    load(bias, conv.bias + channel);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < kPatch; ++column) line[column] = by_column[column][row];
      from_points(line, done);
      for (int column = 0; column < columns; ++column) {
        const auto sum = done[column] + bias;
        const auto activated = sum > 0 ? sum : sum * conv.slope;
        store(conv.output + conv.tiles.cell_at(place, row, column) * conv.outputs + channel,
              activated);
      }
    }
  }
}

template <int Lanes>
void convolve_runs(const Winograd conv, int64_t begin, int64_t end) {
  constexpr int kRows = Lanes == 16 ? kRun : kRun / 2;  // AVX-512 has twice the registers
  const Transformed inputs(conv.inputs), outputs(conv.outputs);
  const std::vector<float> zeros(conv.inputs);
  const int64_t runs = runs_per_block(end - begin);
  for (int64_t run = begin; run < end; run += runs) {
    const int tiles = int(std::min(runs, end - run)) * kRun;
    for (int tile = 0; tile < tiles; ++tile) {
      transform_input<Lanes>(conv, conv.tiles.place_of(run * kRun + tile), zeros.data(), tile,
                             inputs);
    }
    for (int point = 0; point < kPoints; ++point) {
      for (int64_t output = 0; output < conv.outputs; output += 2 * Lanes) {
        const int64_t following = point * conv.outputs + output + 2 * Lanes;
        Upcoming upcoming{reinterpret_cast<const char*>(conv.filters + following * conv.inputs),
                          ceil_div(2 * Lanes * sizeof(float), tiles / kRows)};
        for (int tile = 0; tile < tiles; tile += kRows) {
          multiply<Lanes, kRows>(conv, point, tile, output, inputs, outputs, upcoming);
        }
      }
    }
    for (int tile = 0; tile < tiles; ++tile) {
      transform_output<Lanes>(conv, conv.tiles.place_of(run * kRun + tile), tile, outputs);
    }
  }
}

}  // namespace

void compute(const Threads& threads, const Winograd& convolution) {
  threads.for_ranges(ceil_div(convolution.tiles.count(), kRun), [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    with_simd([&](auto bytes) { convolve_runs<bytes / sizeof(float)>(convolution, begin, end); });
  });
}

}  // namespace roiserve::cpu
