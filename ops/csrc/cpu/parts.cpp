// Deformable part models. Each thread takes a band of rows, and works along them in vectors.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace roiserve::cpu {
namespace {

// The histograms of some rows of cells, with a border for the votes that fall outside.
class Histograms {
 public:
  Histograms(const Hog& hog, int first_row, int rows)
      : hog_(hog),
        first_row_(first_row),
        rows_(rows),
        step_(hog.columns + 4),
        bins_((rows + 2) * step_ * Hog::kDepth),
        energies_((rows + 2) * step_) {}

  void gather() {
    const Hog hog = hog_;  // a copy, which the compiler knows that no store changes
    const int end = hog.end_of_votes(hog.columns), inside = std::min(end, hog.image.width - 1);
    std::vector<float> magnitudes(end), shares(end);
    std::vector<int> slots(end), cells(end);
    for (int x = 1; x < end; ++x) {
      cells[x] = (hog.vote(x).first + 1) * Hog::kDepth;
      shares[x] = hog.vote(x).second_share;
    }
    const int end_y = std::min(hog.end_of_votes(hog.rows), (first_row_ + rows_ + 1) * hog.cell);
    for (int y = std::max(1, (first_row_ - 1) * hog.cell); y < end_y; ++y) {
      const Hog::Vote down = hog.vote(y);
      if (down.first < first_row_ - 1 || down.first >= first_row_ + rows_) continue;
      const int source_y = std::min(y, hog.image.height - 2);
      float* const magnitude = magnitudes.data();
      int* const slot = slots.data();
#pragma omp simd
      for (int x = 1; x < inside; ++x) {
        magnitude[x] = hog.gradient(source_y, x, slot[x]);
      }
      std::fill(magnitude + inside, magnitude + end, magnitude[inside - 1]);
      std::fill(slot + inside, slot + end, slot[inside - 1]);

      float* const upper = &bins_[at(down.first, -1) * Hog::kDepth];
      float* const lower = upper + step_ * Hog::kDepth;
      for (int x = 1; x < end; ++x) {
        const int bin = cells[x] + slot[x];
        const float right = magnitude[x] * shares[x], left = magnitude[x] - right;
        upper[bin] += left * (1 - down.second_share);
        upper[bin + Hog::kDepth] += right * (1 - down.second_share);
        lower[bin] += left * down.second_share;
        lower[bin + Hog::kDepth] += right * down.second_share;
      }
    }
    for (int64_t cell = step_; cell < (rows_ + 1) * step_; ++cell) {
      energies_[cell] = Hog::complete(&bins_[cell * Hog::kDepth]);
    }
  }

  void describe(int row, float* features) const {
    for (int column = 0; column < hog_.columns; ++column) {
      const int64_t cell = at(row + 1, column + 1);
      Hog::describe(&bins_[cell * Hog::kDepth], &energies_[cell], step_,
                    features + column * Hog::kDepth);
    }
  }

 private:
  int64_t at(int row, int column) const { return (row - first_row_ + 1) * step_ + column + 1; }

  const Hog& hog_;
  int first_row_, rows_;
  int64_t step_;
  std::vector<float> bins_, energies_;
};

void raise_to(float* best, const float* scores, const float* costs, int64_t count) {
#pragma omp simd
  for (int64_t at = 0; at < count; ++at) best[at] = greater(best[at], scores[at] - costs[at]);
}

}  // namespace

void compute(const Threads& threads, const Shrinking& shrinking) {
  const Planes from = shrinking.from, to = shrinking.to;
  std::vector<Shrinking::Taps> across(to.width);
  for (int x = 0; x < to.width; ++x) across[x] = shrinking.taps(x, from.width, to.width);
  threads.for_ranges(3 * to.height, [&](int64_t begin, int64_t end) {
    std::vector<float> line(from.width);
    with_simd([&](auto) {
      for (int64_t index = begin; index < end; ++index) {
        const int colour = index / to.height, y = index % to.height;
        const Shrinking::Taps down = shrinking.taps(y, from.height, to.height);
        const float *a = from.row(colour, down.at[0]), *b = from.row(colour, down.at[1]);
        const float* c = from.row(colour, down.at[2]);
#pragma omp simd
        for (int x = 0; x < from.width; ++x) line[x] = down.blend(a[x], b[x], c[x]);
        float* result = to.row(colour, y);
        for (int x = 0; x < to.width; ++x) result[x] = across[x].blend(line.data());
      }
    });
  });
}

void compute(const Threads& threads, const Hog& hog) {
  threads.for_ranges(hog.columns ? hog.rows : 0, [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    Histograms histograms(hog, begin, end - begin + 2);
    with_simd([&](auto) {
      histograms.gather();
      for (int64_t row = begin; row < end; ++row) {
        histograms.describe(row, hog.features + row * hog.columns * Hog::kDepth);
      }
    });
  });
}

// Down and then across. Costs repeat with the channels, so a tile of them serves a whole row.
void compute(const Threads& threads, const DistanceTransform& transform) {
  const int depth = transform.depth, reach = transform.reach, moves = 2 * reach + 1;
  const int64_t length = int64_t(transform.columns) * depth, tile = 16 * int64_t(depth);
  std::vector<float> costs(2 * moves * tile);
  for (size_t at = 0; at < costs.size(); ++at) {
    costs[at] = transform.cost(at % depth, at / tile / moves, int(at / tile % moves) - reach);
  }
  const auto costs_of = [&](bool vertical, int move) {
    return costs.data() + (vertical * moves + reach + move) * tile;
  };
  threads.for_ranges(transform.rows, [&](int64_t begin, int64_t end) {
    std::vector<float> padded(length + 2 * int64_t(reach) * depth, -INFINITY);
    float* const line = padded.data() + int64_t(reach) * depth;
    with_simd([&](auto) {
      for (int y = begin; y < end; ++y) {
        for (int64_t at = 0; at < length; at += tile) {
          const int64_t count = std::min(tile, length - at);
          std::fill_n(line + at, count, -INFINITY);
          for (int move = -std::min(reach, y); move <= reach && y + move < transform.rows; ++move) {
            raise_to(line + at, transform.scores + (y + move) * length + at, costs_of(true, move),
                     count);
          }
        }
        for (int64_t at = 0; at < length; at += tile) {
          const int64_t count = std::min(tile, length - at);
          float* const best = transform.best + y * length + at;
          std::fill_n(best, count, -INFINITY);
          for (int move = -reach; move <= reach; ++move) {
            raise_to(best, line + at + int64_t(move) * depth, costs_of(false, move), count);
          }
        }
      }
    });
  });
}

}  // namespace roiserve::cpu
