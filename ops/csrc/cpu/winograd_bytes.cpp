// Each thread transforms a block of tiles, which stays in the cache. Then, for each group of
// outputs, it multiplies at the 36 points and transforms back. The filters stream past once for
// each block.
#include "cpu/winograd_bytes.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"
#include "cpu/winograd_blocks.h"

namespace roiserve::cpu {
namespace {

using namespace winograd;
constexpr int kGroup = WinogradBytes::kGroup;
template <class T>
using Transformed = Block<T, kGroup>;

// An instruction set's way to add the products of two pairs of 16-bit numbers to each lane.
struct Portable {
  static constexpr int kLanes = 4, kRows = 4;
  using Words = Vector<int32_t, kLanes>;

  static void add_products(Words& sums, const Words& a, const Words& b) {
    sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr int kLanes = 8, kRows = 6;
  using Words = Vector<int32_t, kLanes>;

  static void add_products(Words& sums, const Words& a, const Words& b) {
    Words products;
    asm("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(a), "x"(b));
    sums += products;
  }
};

struct Avx512Vnni {
  static constexpr int kLanes = 16, kRows = 12;
  using Words = Vector<int32_t, kLanes>;

  static void add_products(Words& sums, const Words& a, const Words& b) {
    Words added = sums;  // GCC keeps an array in memory if an operand is one of its elements
    asm("vpdpwssd %2, %1, %0" : "+v"(added) : "v"(a), "v"(b));
    sums = added;
  }
};
#endif

// The paper's matrix B, transposed, times six inputs. Twice over, it takes bytes to under 2**15.
template <class V>
void to_points(const V (&in)[kPatch], V (&out)[kPatch]) {
  const V near_even = in[4] - 4 * in[2], near_odd = in[3] - 4 * in[1];
  const V far_even = in[4] - in[2], far_odd = 2 * (in[3] - in[1]);
  out[0] = 4 * (in[0] - in[2]) + far_even;
  out[1] = near_even + near_odd;
  out[2] = near_even - near_odd;
  out[3] = far_even + far_odd;
  out[4] = far_even - far_odd;
  out[5] = in[5] - in[3] - 2 * far_odd;
}

// The paper's matrix A, transposed, times six points.
template <class V>
void from_points(const V (&in)[kPatch], V (&out)[kTile]) {
  const V near_even = in[1] + in[2], near_odd = in[1] - in[2];
  const V far_even = in[3] + in[4], far_odd = in[3] - in[4];
  out[0] = in[0] + near_even + far_even;
  out[1] = near_odd + 2 * far_odd;
  out[2] = near_even + 4 * far_even;
  out[3] = near_odd + 8 * far_odd + in[5];
}

template <int Lanes>
void transform_input(const WinogradBytes& conv, Place place, const uint8_t* padding, int tile,
                     const Transformed<int16_t>& points) {
  using Shorts = Vector<int16_t, Lanes>;
  const uint8_t* cells[kPatch][kPatch];
  conv.tiles.find_patch(place, conv.input, conv.inputs, padding, cells);
  for (int64_t channel = 0; channel < conv.inputs; channel += Lanes) {
    Shorts line[kPatch], by_row[kPatch][kPatch], done[kPatch];
    for (int row = 0; row < kPatch; ++row) {
      for (int column = 0; column < kPatch; ++column) {
        Vector<uint8_t, Lanes> bytes;
        load(bytes, cells[row][column] + channel);
        line[column] = __builtin_convertvector(bytes, Shorts) - int16_t(conv.input_zero_point);
      }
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

// At one point, sums over all inputs for a few tiles and two vectors of outputs, in registers.
// Meanwhile it fetches the filters that come next, from `upcoming` on, a `step` at a time.
template <class Isa>
void multiply(const WinogradBytes& conv, const int16_t* filters, const int16_t* values,
              int32_t* results, const char*& upcoming, int64_t step) {
  using Words = Isa::Words;
  Words sums[Isa::kRows][2] = {}, left, right;
  for (int64_t first = 0; first < conv.inputs; first += kGroup, values += kBlock * kGroup) {
#pragma GCC unroll 1
    for (int channel = 0; channel < kGroup; channel += 2, filters += 2 * kGroup) {
      load(left, filters);
      load(right, filters + 2 * Isa::kLanes);
      __builtin_prefetch(upcoming += step, 0, 2);
#pragma GCC unroll 12
      for (int row = 0; row < Isa::kRows; ++row) {
        int32_t pair;
        load(pair, values + row * kGroup + channel);
        const Words pairs = Words{} + pair;
        Isa::add_products(sums[row][0], pairs, left);
        Isa::add_products(sums[row][1], pairs, right);
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < Isa::kRows; ++row) {
    store(results + row * kGroup, sums[row][0]);
    store(results + row * kGroup + Isa::kLanes, sums[row][1]);
  }
}

// Writes one tile's group of outputs, which starts at channel `first`.
template <int Lanes>
void transform_output(const WinogradBytes& conv, Place place, int tile, int64_t first,
                      const Transformed<int32_t>& points) {
  using Floats = Vector<float, Lanes>;
  const int64_t rows = std::min<int64_t>(kTile, conv.tiles.height - place.y);
  const int64_t columns = std::min<int64_t>(kTile, conv.tiles.width - place.x);
  for (int64_t channel = first; rows > 0 && channel < first + kGroup; channel += Lanes) {
    Floats line[kPatch], by_column[kPatch][kTile], done[kTile], scale, shift;
    Vector<int32_t, Lanes> words;
    for (int column = 0; column < kPatch; ++column) {
      for (int row = 0; row < kPatch; ++row) {
        load(words, points.at(row * kPatch + column, tile, channel - first));
        load(scale, conv.scales + (row * kPatch + column) * conv.outputs + channel);
        line[row] = __builtin_convertvector(words, Floats) * scale;
      }
      from_points(line, by_column[column]);
    }
    load(shift, conv.shifts + channel);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < kPatch; ++column) line[column] = by_column[column][row];
      from_points(line, done);
      for (int column = 0; column < columns; ++column) {
        Floats value = done[column] * conv.gain + shift + 0.5f;
        value = value > conv.lowest ? value : Floats{} + conv.lowest;
        value = value < 255 ? value : Floats{} + 255;
        words = __builtin_convertvector(value, decltype(words));
        const auto shorts = __builtin_convertvector(words, Vector<int16_t, Lanes>);
        store(conv.output + conv.tiles.cell_at(place, row, column) * conv.outputs + channel,
              __builtin_convertvector(shorts, Vector<uint8_t, Lanes>));
      }
    }
  }
}

template <class Isa>
void convolve_runs(const WinogradBytes conv, int64_t begin, int64_t end) {
  const Transformed<int16_t> inputs(conv.inputs);
  const Transformed<int32_t> outputs(kGroup);
  const std::vector<uint8_t> padding(conv.inputs, uint8_t(conv.input_zero_point));
  Place places[kBlock];
  const int64_t runs = runs_per_block(end - begin);
  for (int64_t run = begin; run < end; run += runs) {
    const int tiles = int(std::min(runs, end - run)) * kRun;
    for (int tile = 0; tile < tiles; ++tile) {
      places[tile] = conv.tiles.place_of(run * kRun + tile);
      transform_input<2 * Isa::kLanes>(conv, places[tile], padding.data(), tile, inputs);
    }
    const int passes = tiles / Isa::kRows * kGroup / (2 * Isa::kLanes);
    const int64_t step = ceil_div(2 * kGroup * sizeof(int16_t), passes);
    const int16_t* filters = conv.filters;
    for (int64_t first = 0; first < conv.outputs; first += kGroup) {
      for (int point = 0; point < kPoints; ++point, filters += conv.inputs * kGroup) {
        const char* upcoming = reinterpret_cast<const char*>(filters + conv.inputs * kGroup);
        for (int tile = 0; tile < tiles; tile += Isa::kRows) {
          for (int output = 0; output < kGroup; output += 2 * Isa::kLanes) {
            multiply<Isa>(conv, filters + 2 * output, inputs.at(point, tile, 0),
                          outputs.at(point, tile, output), upcoming, step);
          }
        }
      }
      for (int tile = 0; tile < tiles; ++tile) {
        transform_output<Isa::kLanes>(conv, places[tile], tile, first, outputs);
      }
    }
  }
}

#ifdef __x86_64__
// As `with_simd` would, but AVX-512 needs two more of its extensions here.
[[gnu::flatten, gnu::target("avx512f,avx512vl,avx512bw,avx512vnni")]] void convolve_with_vnni(
    const WinogradBytes& conv, int64_t begin, int64_t end) {
  convolve_runs<Avx512Vnni>(conv, begin, end);
}

[[gnu::flatten, gnu::target("avx2,fma")]] void convolve_with_avx2(const WinogradBytes& conv,
                                                                  int64_t begin, int64_t end) {
  convolve_runs<Avx2>(conv, begin, end);
}
#endif

}  // namespace

void compute(const Threads& threads, const WinogradBytes& convolution) {
  threads.for_ranges(ceil_div(convolution.tiles.count(), kRun), [&](int64_t begin, int64_t end) {
    if (begin == end) return;
#ifdef __x86_64__
    if (active_simd == Simd::kAvx512 && __builtin_cpu_supports("avx512vnni")) {
      return convolve_with_vnni(convolution, begin, end);
    }
    if (active_simd != Simd::kBaseline) return convolve_with_avx2(convolution, begin, end);
#endif
    convolve_runs<Portable>(convolution, begin, end);
  });
}

}  // namespace roiserve::cpu
