// Every bin's cells and weights, worked out once for all channels.
#pragma once

#include <span>
#include <vector>

#include "geometry/pooling.h"

namespace roiserve::cpu {

template <class T>
struct Tap {
  int cell;  // a row or a column
  T weight;
};

template <class T>
struct BinTaps {
  std::span<const Tap<T>> rows, columns;
};

template <class T>
class TapTable {
 public:
  TapTable(const AnyRule& rule, const Pooling<T>& pooling) : rule_(rule), pooling_(pooling) {
    if (pooling.offsets) return;
    starts_.reserve(pooling.boxes * (pooling.bins.y + pooling.bins.x) + 1);
    taps_.reserve(4 * starts_.capacity());
    for (const Roi<T>& roi : std::span(pooling.rois, pooling.boxes)) {
      const auto [rows, columns] = pooling.sides_of(roi, pooling.levels[pooling.level_of(roi)]);
      for (const Side<T>& side : {rows, columns}) {
        for (int bin = 0; bin < side.bins; ++bin) {
          starts_.push_back(taps_.size());
          if (pooling.usable(roi)) append(taps_, side, bin);
        }
      }
    }
    starts_.push_back(taps_.size());
  }

  // The result lasts until `spare` is next used.
  BinTaps<T> of(int64_t box, int64_t klass, int y, int x, std::vector<Tap<T>>& spare) const {
    if (pooling_.offsets) return of_shifted(box, klass, y, x, spare);
    const size_t* rows = &starts_[box * (pooling_.bins.y + pooling_.bins.x)];
    const size_t* columns = rows + pooling_.bins.y;
    const Tap<T>* taps = taps_.data();
    return {{taps + rows[y], taps + rows[y + 1]}, {taps + columns[x], taps + columns[x + 1]}};
  }

 private:
  // Shifted bins share no rows or columns, so a table of them could outgrow the maps.
  [[gnu::noinline]] BinTaps<T> of_shifted(int64_t box, int64_t klass, int y, int x,
                                          std::vector<Tap<T>>& taps) const {
    const Roi<T>& roi = pooling_.rois[box];
    auto sides = pooling_.sides_of(roi, pooling_.levels[pooling_.level_of(roi)]);
    pooling_.shift(sides, box, klass, y, x);
    taps.clear();
    append(taps, sides.rows, y);
    const size_t rows = taps.size();
    append(taps, sides.columns, x);
    return {std::span(taps).first(rows), std::span(taps).subspan(rows)};
  }

  void append(std::vector<Tap<T>>& taps, const Side<T>& side, int bin) const {
    const size_t start = taps.size();
    const auto add = [&](int cell, T weight) {
      // Neighbouring samples share cells. Merging them saves up to three reads in four.
      for (size_t at = taps.size(); at > start && at + 2 > taps.size(); --at) {
        if (taps[at - 1].cell == cell) {
          taps[at - 1].weight += weight;
          return;
        }
      }
      taps.push_back({cell, weight});
    };
    std::visit([&](const auto& rule) { rule.for_each_tap(side, bin, add); }, rule_);
  }

  const AnyRule& rule_;
  const Pooling<T>& pooling_;
  std::vector<size_t> starts_;
  std::vector<Tap<T>> taps_;
};

}  // namespace roiserve::cpu
