// Deformable convolution for ONNX Runtime, where torchvision's kernel is out of reach. It is a
// tiled matrix product, one of whose factors is sampled as it is loaded. Every tensor is NCHW.
#include "cuda/launch.cuh"

namespace roiserve::cuda {
namespace {

constexpr int kTile = 64;   // a block has this many output cells, and as many of a group's outputs
constexpr int kTerms = 16;  // of the sum over channels and taps, in shared memory at once
constexpr int kSide = 16;   // a block's threads form a square
constexpr int kOwn = kTile / kSide, kThreads = kSide * kSide;

__device__ float sample(const DeformConv& conv, int64_t image, int64_t channel, int tap, int cell) {
  const int64_t offset_group = channel / (conv.inputs / conv.offset_groups);
  const Corners corners = conv.corners_of(image, offset_group, tap, cell / conv.output_cells.x,
                                          cell % conv.output_cells.x);
  const float* map = conv.input + (image * conv.inputs + channel) * conv.input_cells.area();
  float sum = 0;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int read = corners.cells[corner];
    sum = fmaf(corners.weights[corner], read < 0 ? 0.f : map[read], sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ DeformConv conv) {
  __shared__ float samples[kTerms][kTile], weights[kTile][kTerms + 1];
  const int64_t cells = conv.output_cells.area(), outputs = conv.outputs / conv.groups;
  const int64_t inputs = conv.inputs / conv.groups, terms = inputs * conv.taps();
  int64_t image = blockIdx.x;
  const int64_t first_cell = take(image, ceil_div(cells, kTile)) * kTile;
  const int64_t first_output = take(image, ceil_div(outputs, kTile)) * kTile;
  const int64_t group = take(image, conv.groups);
  const int column = threadIdx.x % kSide, row = threadIdx.x / kSide;

  float sums[kOwn][kOwn] = {};
  for (int64_t first_term = 0; first_term < terms; first_term += kTerms) {
    for (int at = threadIdx.x; at < kTerms * kTile; at += kThreads) {
      const int64_t term = first_term + at / kTile, cell = first_cell + at % kTile;
      samples[at / kTile][at % kTile] =
          term < terms && cell < cells ? sample(conv, image, group * inputs + term / conv.taps(),
                                                int(term % conv.taps()), int(cell))
                                       : 0;
    }
    for (int at = threadIdx.x; at < kTile * kTerms; at += kThreads) {
      const int64_t output = first_output + at / kTerms, term = first_term + at % kTerms;
      weights[at / kTerms][at % kTerms] =
          output < outputs && term < terms ? conv.weight[(group * outputs + output) * terms + term]
                                           : 0;
    }
    __syncthreads();
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int own = 0; own < kOwn * kOwn; ++own) {
        const int y = own / kOwn, x = own % kOwn;
        sums[y][x] =
            fmaf(weights[y * kSide + row][term], samples[term][x * kSide + column], sums[y][x]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int own = 0; own < kOwn * kOwn; ++own) {
    const int y = own / kOwn, x = own % kOwn;
    const int64_t output = first_output + y * kSide + row, cell = first_cell + x * kSide + column;
    if (output >= outputs || cell >= cells) continue;
    const int64_t channel = group * outputs + output;
    conv.output[conv.index(conv.outputs, image, channel, int(cell))] =
        sums[y][x] + conv.bias[channel];
  }
}

}  // namespace

void compute(const Stream& stream, const DeformConv& conv) {
  const int64_t tiles =
      ceil_div(conv.output_cells.area(), kTile) * ceil_div(conv.outputs / conv.groups, kTile);
  launch(convolve, stream, conv.images * conv.groups * tiles, kThreads, conv);
}

}  // namespace roiserve::cuda
