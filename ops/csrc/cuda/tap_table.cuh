// One box's taps, worked out once by a block and kept in shared memory.
//
// A tap is a row or a column of the maps, with a weight. A bin reads every pair of a row tap and a
// column tap. Neighbouring samples share cells, so their taps are merged, and each cell is read
// once.
#pragma once

#include "cuda/launch.cuh"

namespace roiserve::cuda {

struct alignas(8) Tap {
  int offset;  // in vectors from the image's first, counting the bin's group of channels
  float weight;
};

// One bin's taps along one axis, as a range of the table.
struct alignas(8) Run {
  int begin, end;
};

// Bins share their rows and columns, unless each has an offset of its own. These are the counts
// of row runs and of column runs.
template <class Stored>
ROISERVE_ANYWHERE Extent runs_of(const Pooling<float, Stored>& pooling) {
  const int bins = pooling.bins.y * pooling.bins.x;
  return pooling.offsets ? Extent{bins, bins} : pooling.bins;
}

// The most merged taps that `runs` runs can have between them, on an axis of `cells`. A rule that
// takes about every cell moves steadily along the axis, so its neighbouring bins share at most two.
inline int64_t max_taps(const RoundedCells&, int64_t runs, int cells) { return cells + 2 * runs; }
inline int64_t max_taps(const WholeCells&, int64_t runs, int cells) { return cells + 2 * runs; }
inline int64_t max_taps(const GridPoints& rule, int64_t runs, int) {
  return 2 * rule.window * runs;
}
inline int64_t max_taps(const ShiftedSamples& rule, int64_t runs, int) {
  return 2 * rule.samples * runs;
}
inline int64_t max_taps(const EvenSamples& rule, int64_t runs, int cells) {
  return rule.samples > 0 ? 2 * rule.samples * runs : cells + 2 * runs;
}

// Calls `visit(cell, weight)` for a bin's taps. A sample touches two cells, so only the last two
// taps can meet a later one.
template <class Rule, class Visit>
__device__ void for_each_merged_tap(const Rule& rule, const Side<float>& side, int bin,
                                    Visit visit) {
  struct Pending {
    int cell = -1;
    float weight = 0;
  } older, newer;
  rule.for_each_tap(side, bin, [&](int cell, float weight) {
    if (cell == newer.cell) {
      newer.weight += weight;
    } else if (cell == older.cell) {
      older.weight += weight;
    } else {
      if (older.cell >= 0) visit(older.cell, older.weight);
      older = newer;
      newer = {cell, weight};
    }
  });
  if (older.cell >= 0) visit(older.cell, older.weight);
  if (newer.cell >= 0) visit(newer.cell, newer.weight);
}

struct TapTable {
  static constexpr int kMaxTaps = 800;  // the finest level of a 1,333-pixel image needs 700
  static constexpr int kMaxRuns = 128;

  Tap taps[kMaxTaps];
  Run runs[kMaxRuns];  // the rows' and then the columns'
  int used;

  // Whether every box's taps are sure to fit.
  template <class Rule, class Stored>
  static bool holds(const Rule& rule, const Pooling<float, Stored>& pooling) {
    const Extent runs = runs_of(pooling);
    const auto taps_of = [&](int count, int cells) {  // shifted bins may all read the same cells
      return pooling.offsets ? count * max_taps(rule, 1, cells) : max_taps(rule, count, cells);
    };
    bool fits = runs.y + runs.x <= kMaxRuns;
    for (int index = 0; index < pooling.level_count; ++index) {
      const Extent cells = pooling.levels[index].cells;
      fits &= taps_of(runs.y, cells.y) + taps_of(runs.x, cells.x) <= kMaxTaps;
    }
    return fits;
  }

  // One thread adds one run. A tap's offset is `first + cell * stride`.
  template <class Rule>
  __device__ Run add_run(const Rule& rule, const Side<float>& side, int bin, int first,
                         int stride) {
    int count = 0;
    for_each_merged_tap(rule, side, bin, [&](int, float) { ++count; });
    const int begin = atomicAdd(&used, count);
    if (begin + count > kMaxTaps) return {};  // `holds` rules this out
    int end = begin;
    for_each_merged_tap(rule, side, bin, [&](int cell, float weight) {
      taps[end++] = {first + cell * stride, weight};
    });
    return {begin, end};
  }
};

}  // namespace roiserve::cuda
