// Pooling, tile by tile. A tile belongs to one thread and takes its boxes in order, so the backward
// pass needs no atomics and is deterministic.
#include <memory>

#include "cpu/bins.h"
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

// Memory that starts on a cache line, and grows when asked. What it holds is then zero.
template <class T>
class Buffer {
 public:
  [[gnu::noinline]] T* with_room_for(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_.assign(lines, {});
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };
  std::vector<Line> lines_;
};

// A run of bins passes through here as [bin][channel], on its way to or from [channel][bin].
template <class T>
struct Stage {
  std::vector<T> values;
  std::vector<int32_t> indices;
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
        runs_(runs_by_group(pooling)) {}

  template <class Reduction>
  void forward() const {
    const bool in_place = pooling_.is_grouped() && pooling_.class_depth() % tiling_.width() == 0;
    // Maps that need no copy are read a box at a time, which also gives more threads work.
    in_parallel(in_place ? pooling_.boxes : tiling_.count(), [&](int64_t index, auto&... tools) {
      in_place ? pool_box<Reduction>(index, tools...) : pool_tile<Reduction>(index, tools...);
    });
  }

  void backward() const {
    in_parallel(tiling_.count(), [&](int64_t index, auto&... tools) { unpool_tile(index, tools...); });
  }

 private:
  // Calls `visit(index, loops, stage, buffer)`, where `loops` is a `BinLoops` of the tiles' width.
  template <int Width = kWidthStep, class Visit>
  void in_parallel(int64_t count, Visit visit) const {
    if constexpr (Width < kMaxWidth) {
      if (Width < tiling_.width()) return in_parallel<Width + kWidthStep>(count, visit);
    }
    threads_.for_ranges(count, [&](int64_t begin, int64_t end) {
      const size_t staged = pooling_.bins.area() * Width;
      Stage<T> stage{std::vector<T>(staged), std::vector<int32_t>(pooling_.argmax ? staged : 0), {}};
      Buffer<T> buffer;
      with_simd([&](auto bytes) {
        const BinLoops<T, Width, decltype(bytes)::value> loops;
        for (int64_t index = begin; index < end; ++index) visit(index, loops, stage, buffer);
      });
    });
  }

  template <class Reduction, class Loops>
  void pool_box(int64_t box, Loops loops, Stage<T>& stage, Buffer<T>&) const {
    const Roi<T>& roi = pooling_.rois[box];
    if (!pooling_.usable(roi)) return;
    const Level<T>& level = pooling_.levels[pooling_.level_of(roi)];
    T* image = level.maps + int64_t(roi.image) * level.cells.area() * pooling_.depth;
    for (int64_t index = 0; index < tiling_.channel_blocks(); ++index) {
      const ChannelBlock channels = tiling_.channel_block(index);
      const Slab<T> slab{image + channels.first, level.cells.x, pooling_.depth};
      pool_run<Reduction>({slab, box, channels, runs_[0][0]}, loops, stage);
    }
  }

  template <class Reduction, class Loops>
  void pool_tile(int64_t index, Loops loops, Stage<T>& stage, Buffer<T>& buffer) const {
    const Tile tile = tiling_[index];
    if (tiling_.boxes_of(tile).empty()) return;
    T* slabs = buffer.with_room_for(tile.groups * tiling_.slab_size(tile));
    tiling_.read(tile, slabs);
    for_each_piece(tile, slabs,
                   [&](const Piece& piece) { pool_run<Reduction>(piece, loops, stage); });
  }

  template <class Loops>
  void unpool_tile(int64_t index, Loops loops, Stage<T>& stage, Buffer<T>& buffer) const {
    const Tile tile = tiling_[index];
    T* slabs = buffer.with_room_for(tile.groups * tiling_.slab_size(tile));
    std::fill_n(slabs, tile.groups * tiling_.slab_size(tile), T(0));
    for_each_piece(tile, slabs, [&](const Piece& piece) {
      pooling_.argmax ? follow_argmax(piece) : unpool_run(piece, loops, stage);
    });
    tiling_.write(tile, slabs);
  }

  // A run of one box's bins, for a block of channels.
  struct Piece {
    Slab<T> slab;
    int64_t box;
    ChannelBlock channels;
    BinRun run;
  };

  int64_t in_pooled(const Piece& piece) const {
    return pooling_.in_pooled(piece.box, piece.channels.first) + piece.run.first;
  }

  template <class Visit>
  void for_each_piece(const Tile& tile, T* slabs, Visit visit) const {
    const int64_t columns = pooling_.levels[tile.level].cells.x;
    for (int64_t group = 0; group < tile.groups; ++group) {
      const Slab<T> slab{slabs + group * tiling_.slab_size(tile), columns, tiling_.width()};
      for (const BinRun& run : runs_[tile.first_group + group]) {
        for (const int64_t box : tiling_.boxes_of(tile)) visit({slab, box, tile.channels, run});
      }
    }
  }

  // Calls `visit(taps, the bin's place on the stage)`.
  template <class Visit>
  void for_each_bin(const Piece& piece, Stage<T>& stage, Visit visit) const {
    int y = piece.run.y, x = piece.run.x;
    for (int64_t bin = 0; bin < piece.run.count; ++bin) {
      visit(taps_.of(piece.box, piece.channels.klass, y, x, stage.spare_taps),
            bin * tiling_.width());
      if (++x == pooling_.bins.x) x = 0, ++y;
    }
  }

  template <class Reduction, class Loops>
  void pool_run(const Piece& piece, Loops, Stage<T>& stage) const {
    for_each_bin(piece, stage, [&](const BinTaps<T>& taps, int64_t at) {
      int32_t* indices = Reduction::kLocates ? &stage.indices[at] : nullptr;
      Loops::template reduce<Reduction>(piece.slab, taps, &stage.values[at], indices);
    });
    const auto unstage = [&](const auto& staged, auto* tensor) {
      transpose(staged.data(), tiling_.width(), tensor + in_pooled(piece), pooling_.bins.area(),
                piece.run.count, piece.channels.count);
    };
    unstage(stage.values, pooling_.pooled);
    if constexpr (Reduction::kLocates) unstage(stage.indices, pooling_.argmax);
  }

  template <class Loops>
  void unpool_run(const Piece& piece, Loops, Stage<T>& stage) const {
    transpose(pooling_.pooled + in_pooled(piece), pooling_.bins.area(), stage.values.data(),
              tiling_.width(), piece.channels.count, piece.run.count);
    for_each_bin(piece, stage, [&](const BinTaps<T>& taps, int64_t at) {
      Loops::spread(piece.slab, taps, &stage.values[at]);
    });
  }

  [[gnu::noinline]] void follow_argmax(const Piece piece) const {
    const uint32_t cells = pooling_.levels[0].cells.area();
    const T* gradients = pooling_.pooled + in_pooled(piece);
    const int32_t* argmax = pooling_.argmax + in_pooled(piece);
    for (int64_t channel = 0; channel < piece.channels.count; ++channel) {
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
