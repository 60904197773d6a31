// The pooling operators' kernels.
#include "bindings/python/module.h"
#include "cpu/bytes.h"

namespace roiserve::python {
namespace {

// What an operator's arguments other than tensors come to. `PoolingSettings` in Python.
using Settings =
    std::tuple<AnyRule, std::array<int, 2> /* bins */, std::vector<double> /* scales */,
               std::array<int, 2> /* groups */, double /* min_cells */>;

// `Pooling` says which of the tensors each pass reads and writes. This leaves out the pooled ones.
template <class T, class Stored = T>
Pooling<T, Stored> describe(int64_t depth, const std::vector<Tensor>& levels, bool channels_last,
                            Tensor rois, std::optional<Tensor> offsets, const Settings& settings) {
  const auto& [rule, bins, scales, groups, min_cells] = settings;
  Pooling<T, Stored> pooling{.images = levels[0].size(0),
                             .boxes = rois.size(0),
                             .depth = depth,
                             .bins = {bins[0], bins[1]},
                             .groups = {groups[0], groups[1]},
                             .channels_last = channels_last,
                             .rois = rois.rows<Roi<T>, T>(),
                             .pooled = nullptr};
  if (offsets) {
    pooling.offsets = offsets->data<T>();
    pooling.classes = offsets->size(1) / 2;
    pooling.parts = offsets->extent(2);
  }
  for (const Tensor& maps : levels) {
    // Checked here, since in a fake it would bound a dynamic size.
    if (maps.size(2) * maps.size(3) > INT32_MAX) {
      throw std::invalid_argument("input must have fewer than 2**31 cells in a map");
    }
    pooling.add_level(maps.data<Stored>(channels_last), maps.extent(2), scales[pooling.level_count],
                      min_cells);
  }
  return pooling;
}

template <class T, class Stored>
void set_pooled(Pooling<T, Stored>& pooling, Tensor pooled, std::optional<Tensor> argmax) {
  pooling.pooled = pooled.data<Stored>();
  pooling.argmax = argmax ? argmax->data<int32_t>() : nullptr;
}

void run_forward(Tensor pooled, std::vector<Tensor> levels, bool channels_last, Tensor rois,
                 std::optional<Tensor> offsets, std::optional<Tensor> argmax, Settings settings) {
  const auto stored_as = [&]<class Stored>(Stored) {
    using T = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
    auto pooling =
        describe<T, Stored>(pooled.size(1), levels, channels_last, rois, offsets, settings);
    set_pooled(pooling, pooled, argmax);
    const auto kernel = [&](const auto& device) { pool(device, std::get<0>(settings), pooling); };
    if constexpr (std::is_same_v<T, Stored>) {
      run(pooled.device(), kernel);
    } else {
      run_on_cuda(pooled.device(), kernel);
    }
  };
  pooled.holds<double>() ? stored_as(double{}) : with_stored_type(pooled, stored_as);
}

void run_on_bytes(Tensor pooled, std::vector<Tensor> levels, Tensor rois, Settings settings,
                  int maps_zero_point, int pooled_zero_point, float scale_ratio) {
  const auto bytes = describe<float, uint8_t>(pooled.size(1), levels, /*channels_last=*/true, rois,
                                              std::nullopt, settings);
  cpu::BytePooling pooling{.geometry = {.images = bytes.images,
                                        .boxes = bytes.boxes,
                                        .depth = bytes.depth,
                                        .bins = bytes.bins,
                                        .groups = bytes.groups,
                                        .channels_last = true,
                                        .rois = bytes.rois,
                                        .pooled = nullptr,
                                        .level_count = bytes.level_count},
                           .maps = {},
                           .pooled = pooled.data<uint8_t>(/*channels_last=*/true),
                           .maps_zero_point = maps_zero_point,
                           .pooled_zero_point = pooled_zero_point,
                           .scale_ratio = scale_ratio};
  for (int index = 0; index < bytes.level_count; ++index) {
    const auto& level = bytes.levels[index];
    pooling.geometry.levels[index] = {nullptr, level.cells, level.scale, level.min_area};
    pooling.maps[index] = level.maps;
  }
  nb::gil_scoped_release unlocked;
  pool(torch_threads(), std::get<0>(settings), pooling);
}

void run_vote(Tensor votes, Tensor maps, Tensor rois, std::optional<Tensor> offsets,
              Settings settings) {
  with_stored_type(maps, [&]<class Stored>(Stored) {
    const auto pooling = describe<float, Stored>(votes.size(1), {maps}, /*channels_last=*/true,
                                                 rois, offsets, settings);
    const int padded_depth = int(maps.size(1) / pooling.groups.area());
    run_on_cuda(votes.device(), [&](const auto& stream) {
      pool_and_vote(stream, std::get<0>(settings), pooling, padded_depth, votes.data<float>());
    });
  });
}

void run_backward(Tensor pooled, std::vector<Tensor> levels, bool channels_last, Tensor rois,
                  std::optional<Tensor> offsets, std::optional<Tensor> argmax, Settings settings,
                  bool deterministic) {
  const auto in_precision = [&]<class T>(T) {
    auto pooling = describe<T>(pooled.size(1), levels, channels_last, rois, offsets, settings);
    set_pooled(pooling, pooled, argmax);
    run(pooled.device(), [&]<class Queue>(Queue device) {
      if constexpr (std::is_same_v<Queue, cuda::Stream>) device.deterministic = deterministic;
      pool_backward(device, std::get<0>(settings), pooling);
    });
  };
  pooled.holds<double>() ? in_precision(double{}) : in_precision(float{});
}

}  // namespace

void bind_pooling(nb::module_& module) {
  nb::enum_<Axis>(module, "Axis")
      .value("NEITHER", Axis::kNeither)
      .value("Y", Axis::kY)
      .value("X", Axis::kX);
  nb::class_<RoundedCells>(module, "RoundedCells").def(nb::init<>());
  nb::class_<WholeCells>(module, "WholeCells").def(nb::init<>());
  nb::class_<EvenSamples>(module, "EvenSamples").def(nb::init<int, bool>());
  nb::class_<GridPoints>(module, "GridPoints").def(nb::init<int>());
  nb::class_<ShiftedSamples>(module, "ShiftedSamples").def(nb::init<int, double, Axis>());
  module.attr("MAX_SAMPLES") = kMaxSamples;
  module.attr("MAX_LEVELS") = kMaxLevels;
  module.attr("MAX_GRID") = kMaxGrid;
  define(module, "pool", run_forward);
  define(module, "pool_bytes", run_on_bytes);
  define(module, "pool_and_vote", run_vote);
  define(module, "pool_backward", run_backward);
}

}  // namespace roiserve::python
