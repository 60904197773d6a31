// Deformable part models. Each thread takes a band of rows, and works along them in vectors.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/mosaic.h"
#include "cpu/simd.h"

namespace roiserve::cpu {
namespace {

// Pixels between the centres of two rows and two columns of cells vote for the same four cells. So
// a pixel's votes are one vector, and a band of pixels is shared out among cells only at its end.
class Ballot {
 public:
  explicit Ballot(const Hog& hog)
      : hog_(hog),
        end_(hog.end_of_votes(hog.columns)),
        blocks_(hog.columns + 3),
        votes_(Hog::kDirections * blocks_ * 4),
        magnitudes_(end_),
        directions_(end_),
        block_of_(end_),
        across_(end_) {
    for (int x = 1; x < end_; ++x) {
      const auto [first, right] = hog.vote(x);
      block_of_[x] = first + 1, across_[x] = Four{1 - right, right, 1 - right, right};
    }
  }

  // Adds to the histograms of `row` in `upper`, and starts those of the next in `lower`.
  void count(int row, float* upper, float* lower) {
    std::ranges::fill(votes_, 0.f);
    const int top = row * hog_.cell + hog_.cell / 2;
    const int bottom = std::min(top + hog_.cell, hog_.end_of_votes(hog_.rows));
    for (int y = std::max(top, 1); y < bottom; ++y) cast(y);
    for (int direction = 0; direction < Hog::kDirections; ++direction) {
      const float* const votes = &votes_[direction * blocks_ * 4];
      const int64_t cells = blocks_ - 1, first = direction * cells;
#pragma omp simd
      for (int64_t x = 0; x < cells; ++x) {
        upper[first + x] += votes[4 * x + 1] + votes[4 * x + 4];
        lower[first + x] = votes[4 * x + 3] + votes[4 * x + 6];
      }
    }
  }

 private:
  using Four = Vector<float, 4>;  // upper left, upper right, lower left, lower right

  void cast(int y) {
    const Hog hog = hog_;  // copies, which the compiler knows that no store changes
    const int end = end_, inside = std::min(end, hog.image.width - 1);
    const int source_y = std::min(y, hog.image.height - 2);
    const int64_t blocks = blocks_;
    float *const magnitude = magnitudes_.data(), *const votes = votes_.data();
    int *const direction = directions_.data(), *const block = block_of_.data();
    const Four* const across = across_.data();
#pragma omp simd
    for (int x = 1; x < inside; ++x) magnitude[x] = hog.gradient(source_y, x, direction[x]);
    std::fill(magnitude + inside, magnitude + end, magnitude[inside - 1]);
    std::fill(direction + inside, direction + end, direction[inside - 1]);

    const float lower = hog.vote(y).second_share;
    const Four down = {1 - lower, 1 - lower, lower, lower};
    for (int x = 1; x < end; ++x) {
      float* const four = votes + 4 * (direction[x] * blocks + block[x]);
      Four sum;
      load(sum, four);
      store(four, Four(sum + across[x] * down * magnitude[x]));
    }
  }

  const Hog& hog_;
  int end_;
  int64_t blocks_;
  std::vector<float> votes_, magnitudes_;
  std::vector<int> directions_, block_of_;
  std::vector<Four> across_;
};

// A row of features needs the histograms of one row, and the energies of three.
void describe_rows(const HogInMosaic level, int begin, int end) {
  const Hog hog = level.hog;
  Hog in_mosaic = hog;  // `describe` takes the distance between features from these
  in_mosaic.rows = level.rows, in_mosaic.columns = level.columns;
  const int64_t step = hog.columns + 2, size = Hog::kDirections * step;
  std::vector<float> histograms(3 * size), energies((end - begin + 2) * step);
  const auto histograms_of = [&](int row) { return &histograms[(row + 3) % 3 * size]; };
  Ballot ballot(hog);
  for (int row = begin - 1; row < end + 2; ++row) {
    ballot.count(row, histograms_of(row), histograms_of(row + 1));
    if (row < begin) continue;
    const float *const newest = histograms_of(row), *const middle = histograms_of(row - 1);
    float* const energy = &energies[(row - begin) * step];
#pragma omp simd
    for (int64_t x = 0; x < step; ++x) energy[x] = Hog::energy(newest + x, step);
    if (row < begin + 2) continue;
    const int64_t first = int64_t(row - 2) * level.columns;
#pragma GCC ivdep
    for (int64_t x = 0; x < hog.columns; ++x) {
      in_mosaic.describe(middle + x + 1, step, energy - 2 * step + x, step, first + x);
    }
  }
}

constexpr int kMargin = 40;  // past a line's end, which two vectors and three taps may read

// A vector of new pixels spans at most two vectors of old ones, so a shuffle can gather them.
template <int Lanes>
void shrink_line(const float* line, const int* firsts, const float* weights, int width, float* to) {
  int x = 0;
  for (; x + Lanes <= width && firsts[x + Lanes - 1] - firsts[x] < 2 * Lanes; x += Lanes) {
    Vector<int, Lanes> places;
    Vector<float, Lanes> low, high, weight, sum = {};
    load(places, firsts + x);
    for (int tap = 0; tap < 3; ++tap) {
      load(low, line + firsts[x] + tap);
      load(high, line + firsts[x] + tap + Lanes);
      load(weight, weights + tap * int64_t(width) + x);
      sum += weight * __builtin_shuffle(low, high, places - firsts[x]);
    }
    store(to + x, sum);
  }
  for (; x < width; ++x) {
    const float* const read = line + firsts[x];
    to[x] = weights[x] * read[0] + weights[width + x] * read[1] + weights[2 * width + x] * read[2];
  }
}

void raise_to(float* best, const float* scores, float cost, int64_t count) {
#pragma omp simd
  for (int64_t at = 0; at < count; ++at) best[at] = greater(best[at], scores[at] - cost);
}

// Down and then across.
void place_row(const Placement level, int component, int row, std::vector<float>& scratch) {
  const int64_t span = int64_t(level.columns - 1) * level.stride + 1;
  const int64_t length = span + 2 * level.reach;
  scratch.resize(length + span);
  float *const line = scratch.data(), *const best = line + length;
  float* const sums = level.sums + component * level.component_step + int64_t(row) * level.columns;
  std::fill_n(sums, level.columns, 0.f);
  for (int number = 0; number < level.parts; ++number) {
    const Placement::Part part = level.part(component, number);
    const int64_t left = part.x - level.reach;
    const int64_t from = clamp<int64_t>(left, 0, level.width - 1);
    const int64_t count = clamp<int64_t>(left + length, 1, level.width) - from;
    float* const inside = line + clamp<int64_t>(-left, 0, length - 1);
    std::fill(line, best + span, -INFINITY);
    for (int move = -level.reach; move <= level.reach; ++move) {
      raise_to(inside, level.line(part, row, move) + from, part.cost(true, move), count);
    }
    std::fill(line, inside, inside[0]);
    std::fill(inside + count, line + length, inside[count - 1]);
    for (int move = -level.reach; move <= level.reach; ++move) {
      raise_to(best, line + level.reach + move, part.cost(false, move), span);
    }
    for (int64_t x = 0; x < level.columns; ++x) sums[x] += best[x * level.stride];
  }
}

}  // namespace

void compute(const Threads& threads, const Shrinking& shrinking) {
  const Planes from = shrinking.from, to = shrinking.to;
  std::vector<int> firsts(to.width);
  std::vector<float> weights(3 * int64_t(to.width));
  for (int x = 0; x < to.width; ++x) {
    const Shrinking::Taps taps = shrinking.taps(x, from.width, to.width);
    firsts[x] = taps.at[0];
    for (int tap = 0; tap < 3; ++tap) weights[tap * int64_t(to.width) + x] = taps.weights[tap];
  }
  threads.for_ranges(to.height, [&](int64_t begin, int64_t end) {
    std::vector<float> blended(from.width + kMargin);
    with_simd([&](auto bytes) {
      float* const line = blended.data();
      for (int y = begin; y < end; ++y) {
        const Shrinking::Taps down = shrinking.taps(y, from.height, to.height);
        for (int colour = 0; colour < 3; ++colour) {
          const float *a = from.row(colour, down.at[0]), *b = from.row(colour, down.at[1]);
          const float* c = from.row(colour, down.at[2]);
#pragma omp simd
          for (int x = 0; x < from.width; ++x) line[x] = down.blend(a[x], b[x], c[x]);
          line[from.width] = line[from.width + 1] = line[from.width - 1];
          shrink_line<bytes / sizeof(float)>(line, firsts.data(), weights.data(), to.width,
                                             to.row(colour, y));
        }
      }
    });
  });
}

void compute(const Threads& threads, const Hog& hog) {
  compute(threads, HogInMosaic{hog, hog.rows, hog.columns});
}

void compute(const Threads& threads, const HogInMosaic& level) {
  threads.for_ranges(level.hog.columns ? level.hog.rows : 0, [&](int64_t begin, int64_t end) {
    if (begin < end) with_simd([&](auto) { describe_rows(level, begin, end); });
  });
}

void compute(const Threads& threads, const Placement& level) {
  threads.for_ranges(int64_t(level.components) * level.rows, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch;
    with_simd([&](auto) {
      for (int64_t at = begin; at < end; ++at) {
        place_row(level, at / level.rows, at % level.rows, scratch);
      }
    });
  });
}

}  // namespace roiserve::cpu
