// Pooling, tile by tile. A tile belongs to one thread and takes its boxes in order, so the backward
// pass needs no atomics and is deterministic.
#include <tuple>

#include "cpu/bins.h"
#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/tiles.h"

namespace roiserve::cpu {
namespace {

// Bins of one group that follow each other in the pooled tensor.
struct BinRun {
  int y, x, first, count;
};

template <class T>
std::vector<std::vector<BinRun>> runs_by_group(const Pooling<T>& pooling) {
  std::vector<std::vector<BinRun>> by_group(pooling.groups.area());
  for (int y = 0, bin = 0; y < pooling.bins.y; ++y) {
    for (int x = 0; x < pooling.bins.x; ++x, ++bin) {
      std::vector<BinRun>& runs = by_group[pooling.group_of(y, x)];
      if (runs.empty() || runs.back().first + runs.back().count < bin) {
        runs.push_back({y, x, bin, 0});
      }
      ++runs.back().count;
    }
  }
  return by_group;
}

// The usable boxes, in an order in which each finds cells that the last ones left in cache.
template <class T>
std::vector<int64_t> neighbours_together(const Pooling<T>& pooling) {
  std::vector<std::tuple<T, T, T, int64_t>> places;
  for (int64_t box = 0; box < pooling.boxes; ++box) {
    const Roi<T>& roi = pooling.rois[box];
    if (!pooling.usable(roi)) continue;
    const T band = std::floor((roi.y1 / 2 + roi.y2 / 2) * pooling.levels[0].scale / 16);
    places.emplace_back(roi.image, band, roi.x1 + roi.x2, box);
  }
  std::ranges::sort(places);
  std::vector<int64_t> boxes;
  for (const auto& place : places) boxes.push_back(std::get<3>(place));
  return boxes;
}

// A thread's own memory. A run of bins is staged as [bin][channel], on its way to or from the
// pooled tensor's [channel][bin].
template <class T>
struct Workspace {
  Buffer<T> tile;
  std::vector<T> staged;
  std::vector<int32_t> staged_indices;
  std::vector<Tap<T>> spare_taps;
};

template <class T>
class Pooler {
 public:
  Pooler(const Threads& threads, const AnyRule& rule, const Pooling<T>& pooling)
      : threads_(threads),
        pooling_(pooling),
        tiling_(pooling),
        taps_(rule, pooling),
        runs_(runs_by_group(pooling)) {
    if (tiling_.interleaved()) {
      image_tiles_ = storage_.with_room_for(tiling_.count_an_image() * tiling_.buffer_size(0));
    }
  }

  template <class Reduction>
  void forward() const {
    if (pooling_.is_grouped() && pooling_.class_depth() % tiling_.width() == 0) {
      // These maps need no copy.
      const std::vector<int64_t> boxes = neighbours_together(pooling_);
      return in_parallel(boxes.size(), pooling_.depth, [&](int64_t index, Workspace<T>& own) {
        pool_box<Reduction>(boxes[index], own);
      });
    }
    for_each_tile<Copy::kFromMaps>(
        [&](int64_t index, Workspace<T>& own) { pool_tile<Reduction>(index, own); });
  }

  void backward() const {
    for_each_tile<Copy::kToMaps>(
        [&](int64_t index, Workspace<T>& own) { unpool_tile(index, own); });
  }

 private:
  // Copies interleaved maps too. A tile of any others is left to copy itself.
  template <Copy Way, class Visit>
  void for_each_tile(Visit visit) const {
    const int64_t count = tiling_.count_an_image();
    if (!image_tiles_) return in_parallel(pooling_.images * count, tiling_.width(), visit);
    for (int64_t image = 0; image < pooling_.images; ++image) {
      if (Way == Copy::kFromMaps && tiling_.boxes_of(tiling_[image * count]).empty()) continue;
      if (Way == Copy::kFromMaps) tiling_.template copy_image<Way>(threads_, image, image_tiles_);
      in_parallel(count, tiling_.width(),
                  [&](int64_t index, Workspace<T>& own) { visit(image * count + index, own); });
      if (Way == Copy::kToMaps) tiling_.template copy_image<Way>(threads_, image, image_tiles_);
    }
  }

  template <class Visit>
  void in_parallel(int64_t count, int64_t staged_channels, Visit visit) const {
    threads_.for_ranges(count, [&](int64_t begin, int64_t end) {
      Workspace<T> own;
      own.staged.resize(pooling_.bins.area() * staged_channels);
      if (pooling_.argmax) own.staged_indices.resize(own.staged.size());
      for (int64_t index = begin; index < end; ++index) visit(index, own);
    });
  }

  // Calls `visit` with the `BinLoops` for the tiles' width and this CPU. It is compiled a dozen
  // times over, so it should hold only the innermost loops.
  template <int Width = kWidthStep, class Visit>
  void with_loops(Visit visit) const {
    if constexpr (Width < kMaxWidth) {
      if (Width < tiling_.width()) return with_loops<Width + kWidthStep>(visit);
    }
    with_simd([&](auto bytes) { visit(BinLoops<T, Width, decltype(bytes)::value>{}); });
  }

  // A run of one box's bins, for some channels.
  struct Piece {
    Slab<T> slab;
    int64_t box, next_box;
    ChannelBlock channels;
    BinRun run;
  };

  template <class Reduction>
  void pool_box(int64_t box, Workspace<T>& own) const {
    const Roi<T>& roi = pooling_.rois[box];
    const Level<T>& level = pooling_.levels[pooling_.level_of(roi)];
    T* image = level.maps + int64_t(roi.image) * level.cells.area() * pooling_.depth;
    for (int64_t klass = 0, depth = pooling_.class_depth(); klass < pooling_.classes; ++klass) {
      const Slab<T> slab{image + klass * depth, level.cells.x, pooling_.depth};
      pool_piece<Reduction>({slab, box, box, {klass, klass * depth, depth}, runs_[0][0]}, own);
    }
  }

  template <class Reduction>
  void pool_tile(int64_t index, Workspace<T>& own) const {
    const Tile tile = tiling_[index];
    if (tiling_.boxes_of(tile).empty()) return;
    T* buffer = buffer_of(index, tile, own);
    if (!image_tiles_) tiling_.template copy<Copy::kFromMaps>(tile, buffer);
    for_each_piece(tile, buffer, [&](const Piece& piece) { pool_piece<Reduction>(piece, own); });
  }

  void unpool_tile(int64_t index, Workspace<T>& own) const {
    const Tile tile = tiling_[index];
    T* buffer = buffer_of(index, tile, own);
    std::fill_n(buffer, tiling_.buffer_size(tile.level), T(0));
    for_each_piece(tile, buffer, [&](const Piece& piece) {
      pooling_.argmax ? follow_argmax(piece) : unpool_piece(piece, own);
    });
    if (!image_tiles_) tiling_.template copy<Copy::kToMaps>(tile, buffer);
  }

  T* buffer_of(int64_t index, const Tile& tile, Workspace<T>& own) const {
    const int64_t size = tiling_.buffer_size(tile.level);
    return image_tiles_ ? image_tiles_ + index % tiling_.count_an_image() * size
                        : own.tile.with_room_for(size);
  }

  int64_t in_pooled(const Piece& piece) const {
    return pooling_.in_pooled(piece.box, piece.channels.first) + piece.run.first;
  }

  template <class Visit>
  void for_each_piece(const Tile& tile, T* buffer, Visit visit) const {
    const Slab<T> slab{buffer, pooling_.levels[tile.level].cells.x, tiling_.width()};
    for (const BinRun& run : runs_[tile.group]) {
      const std::vector<int64_t>& boxes = tiling_.boxes_of(tile);
      for (size_t i = 0; i < boxes.size(); ++i) {
        visit({slab, boxes[i], boxes[std::min(i + 1, boxes.size() - 1)], tile.channels, run});
      }
    }
  }

  // Calls `visit(the bin's place in the run, its taps)`.
  template <class Visit>
  void for_each_bin(const Piece piece, Workspace<T>& own, Visit visit) const {
    int y = piece.run.y, x = piece.run.x;
    for (int64_t bin = 0; bin < piece.run.count; ++bin) {
      visit(bin, taps_.of(piece.box, piece.channels.klass, y, x, own.spare_taps));
      if (++x == pooling_.bins.x) x = 0, ++y;
    }
  }

  // Where a piece is all of a box's bins, its pooled values are adjacent. Each bin fetches a share
  // of those that are needed next, so that memory and arithmetic overlap.
  void prefetch_share(const Piece& piece, int64_t box, int64_t bin) const {
    if (piece.run.count < pooling_.bins.area()) return;
    const int64_t at = pooling_.in_pooled(box, piece.channels.first) + bin * piece.channels.count;
    prefetch(pooling_.pooled + at, piece.channels.count);
    if (pooling_.argmax) prefetch(pooling_.argmax + at, piece.channels.count);
  }

  template <class Reduction>
  void pool_piece(const Piece& piece, Workspace<T>& own) const {
    const int64_t channels = piece.channels.count, bins = piece.run.count, width = tiling_.width();
    T* const staged = own.staged.data();
    int32_t* const indices = own.staged_indices.data();
    with_loops([&](auto loops) {
      for_each_bin(piece, own, [&](int64_t bin, const BinTaps<T>& taps) {
        prefetch_share(piece, piece.box, bin);
        Slab<T> slab = piece.slab;
        for (int64_t first = 0; first < channels; first += width, slab.origin += width) {
          const int64_t at = first * bins + bin * width;
          loops.template reduce<Reduction>(slab, taps, staged + at,
                                           Reduction::kLocates ? indices + at : nullptr);
        }
      });
    });
    const auto unstage = [&](const auto* from, auto* to) {
      for (int64_t first = 0; first < channels; first += width) {
        transpose(from + first * bins, width, to + in_pooled(piece) + first * pooling_.bins.area(),
                  pooling_.bins.area(), bins, std::min(width, channels - first));
      }
    };
    unstage(staged, pooling_.pooled);
    if constexpr (Reduction::kLocates) unstage(indices, pooling_.argmax);
  }

  void unpool_piece(const Piece& piece, Workspace<T>& own) const {
    T* const staged = own.staged.data();
    const int64_t width = tiling_.width();
    transpose(pooling_.pooled + in_pooled(piece), pooling_.bins.area(), staged, width,
              piece.channels.count, piece.run.count);
    with_loops([&](auto loops) {
      for_each_bin(piece, own, [&](int64_t bin, const BinTaps<T>& taps) {
        prefetch_share(piece, piece.next_box, bin);
        loops.spread(piece.slab, taps, staged + bin * width);
      });
    });
  }

  void follow_argmax(const Piece piece) const {
    const uint32_t cells = pooling_.levels[0].cells.area();
    const T* gradients = pooling_.pooled + in_pooled(piece);
    const int32_t* argmax = pooling_.argmax + in_pooled(piece);
    for (int64_t channel = 0; channel < piece.channels.count; ++channel) {
      const int64_t next = pooling_.in_pooled(piece.next_box, piece.channels.first + channel);
      prefetch(pooling_.pooled + next, piece.run.count);
      prefetch(pooling_.argmax + next, piece.run.count);
      for (int bin = 0; bin < piece.run.count; ++bin, ++gradients, ++argmax) {
        const uint32_t cell = *argmax;
        if (cell < cells) piece.slab.origin[cell * piece.slab.cell_stride + channel] += *gradients;
      }
    }
  }

  const Threads& threads_;
  const Pooling<T>& pooling_;
  Tiling<T> tiling_;
  TapTable<T> taps_;
  std::vector<std::vector<BinRun>> runs_;
  Buffer<T> storage_;
  T* image_tiles_ = nullptr;  // the buffers of one image's tiles, if they are interleaved
};

}  // namespace

template <class T>
void pool(const Threads& threads, const AnyRule& rule, const Pooling<T>& pooling) {
  for (int64_t box = 0; box < pooling.boxes; ++box) {
    if (pooling.usable(pooling.rois[box])) continue;
    const int64_t begin = pooling.in_pooled(box, 0), end = pooling.in_pooled(box + 1, 0);
    std::fill(pooling.pooled + begin, pooling.pooled + end, T(0));
    if (pooling.argmax) std::fill(pooling.argmax + begin, pooling.argmax + end, -1);
  }
  const Pooler<T> pooler(threads, rule, pooling);
  if (!std::holds_alternative<RoundedCells>(rule)) return pooler.template forward<Sum>();
  pooling.argmax ? pooler.template forward<ArgMax>() : pooler.template forward<Max>();
}

template <class T>
void pool_backward(const Threads& threads, const AnyRule& rule, const Pooling<T>& pooling) {
  Pooler<T>(threads, rule, pooling).backward();
}

template void pool(const Threads&, const AnyRule&, const Pooling<float>&);
template void pool(const Threads&, const AnyRule&, const Pooling<double>&);
template void pool_backward(const Threads&, const AnyRule&, const Pooling<float>&);
template void pool_backward(const Threads&, const AnyRule&, const Pooling<double>&);

}  // namespace roiserve::cpu
