// Deformable part models. A thread gathers all that one result needs, so there are no atomics.
#include "cuda/launch.cuh"

namespace roiserve::cuda {
namespace {

constexpr int kThreads = 128;

__device__ int64_t thread_number() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

template <class Kernel, class... Arguments>
void for_each(Kernel kernel, const Stream& stream, int64_t count, const Arguments&... arguments) {
  launch(kernel, stream, ceil_div(count, kThreads), kThreads, arguments...);
}

__global__ void shrink(Shrinking shrinking) {
  const Planes from = shrinking.from, to = shrinking.to;
  int64_t index = thread_number();
  const int x = int(take(index, to.width)), y = int(take(index, to.height));
  if (index > 0) return;
  const Shrinking::Taps across = shrinking.taps(x, from.width, to.width);
  const Shrinking::Taps down = shrinking.taps(y, from.height, to.height);
  for (int colour = 0; colour < 3; ++colour) {
    const float *a = from.row(colour, down.at[0]), *b = from.row(colour, down.at[1]);
    const float* c = from.row(colour, down.at[2]);
    const auto column = [&](int at) { return down.blend(a[at], b[at], c[at]); };
    to.row(colour, y)[x] =
        across.blend(column(across.at[0]), column(across.at[1]), column(across.at[2]));
  }
}

__device__ float share_for(int cell, Hog::Vote vote) {
  return vote.first == cell       ? 1 - vote.second_share
         : vote.first + 1 == cell ? vote.second_share
                                  : 0;
}

ROISERVE_ANYWHERE int64_t cells_of(const Hog& hog) {
  return int64_t(hog.rows + 2) * (hog.columns + 2);
}

__global__ void gather(Hog hog, float* histograms, float* energies) {
  const int64_t cell = thread_number();
  const int64_t row = cell / (hog.columns + 2), column = cell % (hog.columns + 2);
  if (row >= hog.rows + 2) return;
  const int top = int(row) * hog.cell - hog.cell / 2, left = int(column) * hog.cell - hog.cell / 2;
  const int bottom = lesser(top + 2 * hog.cell, hog.end_of_votes(hog.rows));
  const int right = lesser(left + 2 * hog.cell, hog.end_of_votes(hog.columns));
  float bins[Hog::kDirections] = {};
  for (int y = greater(top, 1); y < bottom; ++y) {
    const float down = share_for(int(row), hog.vote(y));
    for (int x = greater(left, 1); x < right; ++x) {
      int direction;
      const float magnitude =
          hog.gradient(lesser(y, hog.image.height - 2), lesser(x, hog.image.width - 2), direction);
      bins[direction] += magnitude * share_for(int(column), hog.vote(x)) * down;
    }
  }
  energies[cell] = Hog::energy(bins, 1);
  for (int at = 0; at < Hog::kDirections; ++at) histograms[at * cells_of(hog) + cell] = bins[at];
}

__global__ void describe(Hog hog, const float* histograms, const float* energies) {
  const int64_t index = thread_number(), row = index / hog.columns, step = hog.columns + 2;
  if (row >= hog.rows) return;
  const int64_t corner = row * step + index % hog.columns;
  hog.describe(histograms + corner + step + 1, cells_of(hog), energies + corner, step, index);
}

__global__ void place(Placement level) {
  int64_t component = thread_number();
  const int64_t column = take(component, level.columns), row = take(component, level.rows);
  if (component >= level.components) return;
  float sum = 0;
  for (int number = 0; number < level.parts; ++number) {
    const Placement::Part part = level.part(int(component), number);
    float best = -INFINITY;
    for (int across = -level.reach; across <= level.reach; ++across) {
      const int64_t x = clamp<int64_t>(part.x + column * level.stride + across, 0, level.width - 1);
      for (int down = -level.reach; down <= level.reach; ++down) {
        const float response = level.line(part, int(row), down)[x];
        best = greater(best, response - part.cost(true, down) - part.cost(false, across));
      }
    }
    sum += best;
  }
  level.sums[component * level.component_step + row * level.columns + column] = sum;
}

}  // namespace

void compute(const Stream& stream, const Shrinking& shrinking) {
  for_each(shrink, stream, int64_t(shrinking.to.height) * shrinking.to.width, shrinking);
}

void compute(const Stream& stream, const Hog& hog) {
  if (hog.rows == 0 || hog.columns == 0) return;
  const int64_t cells = cells_of(hog);
  float* histograms = stream.scratch<float>(cells * (Hog::kDirections + 1));
  float* energies = histograms + cells * Hog::kDirections;
  for_each(gather, stream, cells, hog, histograms, energies);
  for_each(describe, stream, int64_t(hog.rows) * hog.columns, hog, histograms, energies);
}

void compute(const Stream& stream, const Placement& level) {
  for_each(place, stream, int64_t(level.components) * level.rows * level.columns, level);
}

}  // namespace roiserve::cuda
