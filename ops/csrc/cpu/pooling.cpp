// Position-sensitive pooling, tile by tile. A tile belongs to one thread and takes its boxes in
// order, so the backward pass needs no atomics and is deterministic.
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/taps.h"
#include "cpu/tiles.h"

namespace roiserve::cpu {
namespace {

// A cell's `Width` channels, held in registers.
template <class T, int Width, int Bytes>
struct Channels {
  static constexpr int kLanes = std::gcd(Width, Bytes / int(sizeof(T)));
  static constexpr int kVectors = Width / kLanes;
  Vector<T, kLanes> vectors[kVectors];

  void add_from(const T* cell, T weight) {
    for (int v = 0; v < kVectors; ++v) {
      Vector<T, kLanes> values;
      load(values, cell + v * kLanes);
      vectors[v] += weight * values;
    }
  }

  void add_to(T* cell, T weight) const {
    for (int v = 0; v < kVectors; ++v) {
      Vector<T, kLanes> values;
      load(values, cell + v * kLanes);
      store(cell + v * kLanes, values + weight * vectors[v]);
    }
  }

  void scatter(T* to, int64_t stride, int64_t count) const {
    T values[Width];
    for (int v = 0; v < kVectors; ++v) store(values + v * kLanes, vectors[v]);
    for (int64_t channel = 0; channel < count; ++channel) to[channel * stride] = values[channel];
  }

  void gather(const T* from, int64_t stride, int64_t count) {
    T values[Width] = {};
    for (int64_t channel = 0; channel < count; ++channel) values[channel] = from[channel * stride];
    for (int v = 0; v < kVectors; ++v) load(vectors[v], values + v * kLanes);
  }
};

template <class T>
struct Bin {
  std::span<const Tap<T>> rows, columns;
  T* slab;
  int64_t in_pooled;  // where the tile's first channel of this bin is

  template <class Visit>
  void for_each_cell(Visit visit) const {
    for (const Tap<T>& row : rows) {
      for (const Tap<T>& column : columns) {
        visit(slab + row.offset + column.offset, row.weight * column.weight);
      }
    }
  }
};

template <class T>
class Pooler {
 public:
  template <class Rule>
  Pooler(const Rule& rule, const PoolingShape& shape, const Roi<T>* rois)
      : shape_(shape), tiling_(shape), taps_(rule, shape, rois, tiling_.width()) {}

  void forward(const Threads& threads, const T* maps, T* pooled) const {
    for_each_tile(threads, [&](const Tile& tile, T* buffer, auto zeros) {
      if (taps_.boxes_of(tile.image).empty()) return;
      tiling_.read(tile, maps, buffer);
      for_each_bin(tile, buffer, [&](const Bin<T>& bin) {
        auto sums = zeros;
        bin.for_each_cell([&](const T* cell, T weight) { sums.add_from(cell, weight); });
        sums.scatter(pooled + bin.in_pooled, shape_.bins.area(), tile.channels);
      });
    });
  }

  void backward(const Threads& threads, const T* pooled_grad, T* maps_grad) const {
    for_each_tile(threads, [&](const Tile& tile, T* buffer, auto grads) {
      std::fill_n(buffer, tile.groups * tiling_.slab_size(), T(0));
      for_each_bin(tile, buffer, [&](const Bin<T>& bin) {
        grads.gather(pooled_grad + bin.in_pooled, shape_.bins.area(), tile.channels);
        bin.for_each_cell([&](T* cell, T weight) { grads.add_to(cell, weight); });
      });
      tiling_.write(tile, buffer, maps_grad);
    });
  }

 private:
  // Calls `visit(tile, buffer, zeros)`, where `zeros` is a `Channels` of the tiling's width.
  template <int Width = Tiling::kWidthStep, class Visit>
  void for_each_tile(const Threads& threads, Visit visit) const {
    if constexpr (Width < Tiling::kMaxWidth) {
      if (Width < tiling_.width()) return for_each_tile<Width + Tiling::kWidthStep>(threads, visit);
    }
    threads.for_ranges(tiling_.count(), [&](int64_t begin, int64_t end) {
      struct alignas(64) Line {
        T values[64 / sizeof(T)];
      };
      std::vector<Line> buffer(ceil_div(tiling_.buffer_size() * sizeof(T), sizeof(Line)));
      with_simd([&](auto bytes) {
        for (int64_t index = begin; index < end; ++index) {
          visit(tiling_[index], reinterpret_cast<T*>(buffer.data()),
                Channels<T, Width, decltype(bytes)::value>{});
        }
      });
    });
  }

  template <class Visit>
  void for_each_bin(const Tile& tile, T* buffer, Visit visit) const {
    for (int y = 0; y < shape_.bins.y; ++y) {
      for (int x = 0; x < shape_.bins.x; ++x) {
        const int64_t slab = shape_.group_of(y, x) - tile.first_group;
        if (slab < 0 || slab >= tile.groups) continue;
        for (const int64_t box : taps_.boxes_of(tile.image)) {
          const int64_t plane = box * shape_.depth + tile.first_channel;
          visit(Bin<T>{taps_.rows(box, y), taps_.columns(box, x),
                       buffer + slab * tiling_.slab_size(),
                       (plane * shape_.bins.y + y) * shape_.bins.x + x});
        }
      }
    }
  }

  PoolingShape shape_;
  Tiling tiling_;
  TapTable<T> taps_;
};

}  // namespace

template <class Rule, class T>
void pool(const Threads& threads, const Rule& rule, const PoolingShape& shape, const Roi<T>* rois,
          const T* maps, T* pooled) {
  const int64_t box_size = shape.depth * shape.bins.area();
  for (int64_t box = 0; box < shape.boxes; ++box) {
    if (!rois[box].usable(shape)) std::fill_n(pooled + box * box_size, box_size, T(0));
  }
  Pooler<T>(rule, shape, rois).forward(threads, maps, pooled);
}

template <class Rule, class T>
void pool_backward(const Threads& threads, const Rule& rule, const PoolingShape& shape,
                   const Roi<T>* rois, const T* pooled_grad, T* maps_grad) {
  Pooler<T>(rule, shape, rois).backward(threads, pooled_grad, maps_grad);
}

#define INSTANTIATE(Rule, T)                                                                    \
  template void pool(const Threads&, const Rule&, const PoolingShape&, const Roi<T>*, const T*, \
                     T*);                                                                       \
  template void pool_backward(const Threads&, const Rule&, const PoolingShape&, const Roi<T>*,  \
                              const T*, T*);
INSTANTIATE(WholeCells, float)
INSTANTIATE(WholeCells, double)
INSTANTIATE(AlignedSamples, float)
INSTANTIATE(AlignedSamples, double)

}  // namespace roiserve::cpu
