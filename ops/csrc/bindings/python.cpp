// The kernels for Python, over DLPack. `roiserve_ops` checks shapes and allocates the results.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cuda/kernels.h"

namespace nb = nanobind;

namespace roiserve {
namespace {

template <class T, int Axes>
using Array = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig>;

// A device, a stream's handle, a function from a size in bytes to the address of scratch memory,
// and whether to be deterministic. Without one, the kernel runs on the CPU.
using CudaQueue = std::optional<std::tuple<int, uintptr_t, nb::callable, bool>>;

// From PyTorch's stable C interface. Found at run time, so that one build serves every version.
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, cpu::Threads::Range, void*) = nullptr;

void use_torch_threads(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = handle ? dlsym(handle, "torch_parallel_for") : nullptr;
  if (!symbol) throw nb::import_error("roiserve_ops needs PyTorch 2.10 or later");
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(symbol);
}

void run_on_torch_threads(const void*, int64_t count, cpu::Threads::Range range, void* closure) {
  // Running out of memory is the only way in which a kernel throws.
  if (torch_parallel_for(0, count, 1, range, closure) != 0) throw std::bad_alloc();
}

// Calls `kernel` with a `cpu::Threads` or a `cuda::Stream`. That argument's namespace then decides
// which `pool` or `select` the kernel means.
template <class Kernel>
void run(const CudaQueue& queue, Kernel kernel) {
  if (!queue) {
    nb::gil_scoped_release unlocked;
    return kernel(cpu::Threads{run_on_torch_threads});
  }
#ifdef ROISERVE_CUDA
  const auto allocate = [&](size_t bytes) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(std::get<2>(*queue)(bytes)));
  };
  kernel(cuda::Stream{std::get<0>(*queue), reinterpret_cast<void*>(std::get<1>(*queue)), allocate,
                      std::get<3>(*queue)});
#else
  throw std::logic_error("built without CUDA");
#endif
}

template <class Row, class AnyArray>
Row* rows_of(const AnyArray& array) {
  return reinterpret_cast<Row*>(array.data());
}

template <class AnyArray>
Extent extent_of(const AnyArray& array, int y_axis) {
  return {int(array.shape(y_axis)), int(array.shape(y_axis + 1))};
}

// What an operator's arguments other than tensors come to.
struct Variant {
  AnyRule rule;
  std::array<int, 2> groups;
  std::vector<double> scales;
  double min_cells;
};

// `levels` are in memory order. `Pooling` says which tensors each pass reads and writes.
template <bool Backward, class T>
void run_pooling(const CudaQueue& queue, Array<T, 4> pooled, std::vector<Array<T, 4>> levels,
                 bool channels_last, Array<T, 2> rois, std::optional<Array<T, 4>> offsets,
                 std::optional<Array<int32_t, 4>> argmax, const Variant& variant) {
  Pooling<T> pooling{.images = int64_t(levels[0].shape(0)),
                     .boxes = int64_t(rois.shape(0)),
                     .depth = int64_t(pooled.shape(1)),
                     .bins = extent_of(pooled, 2),
                     .groups = {variant.groups[0], variant.groups[1]},
                     .channels_last = channels_last,
                     .rois = rows_of<Roi<T>>(rois),
                     .pooled = pooled.data(),
                     .argmax = argmax ? argmax->data() : nullptr};
  if (offsets) {
    pooling.offsets = offsets->data();
    pooling.classes = offsets->shape(1) / 2;
    pooling.parts = extent_of(*offsets, 2);
  }
  for (const Array<T, 4>& maps : levels) {
    pooling.add_level(maps.data(), extent_of(maps, channels_last ? 1 : 2),
                      variant.scales[pooling.level_count], variant.min_cells);
  }
  run(queue, [&](const auto& device) {
    Backward ? pool_backward(device, variant.rule, pooling) : pool(device, variant.rule, pooling);
  });
}

struct Limits {
  float min_score;
  int64_t max_considered;
  double threshold;
  bool by_cover;
};

// Indices, boxes, scores and counts.
template <class T>
using Kept = std::tuple<Array<int64_t, 2>, Array<T, 3>, Array<float, 2>, Array<int64_t, 1>>;

// For any T x, `x > result` exactly when `x > threshold`.
template <class T>
T rounded_down(double threshold) {
  return T(threshold) > threshold ? std::nextafter(T(threshold), T(-INFINITY)) : T(threshold);
}

template <class Source, class T>
void run_selection(const CudaQueue& queue, const Source& source, const float* scores,
                   const int64_t* labels, const Limits& limits, const Kept<T>& kept) {
  const auto& [indices, boxes, kept_scores, counts] = kept;
  const Selection<T> selection{.images = int64_t(indices.shape(0)),
                               .candidates = source.candidates,
                               .scores = scores,
                               .labels = labels,
                               .min_score = limits.min_score,
                               .max_considered = lesser(limits.max_considered, source.candidates),
                               .max_kept = int64_t(indices.shape(1)),
                               .overlap = {rounded_down<T>(limits.threshold), limits.by_cover},
                               .kept_indices = indices.data(),
                               .kept_boxes = rows_of<Box<T>>(boxes),
                               .kept_scores = kept_scores.data(),
                               .counts = counts.data()};
  run(queue, [&](const auto& device) { select(device, source, selection); });
}

template <class T>
void select_boxes(const CudaQueue& queue, Array<T, 3> boxes, Array<float, 2> scores,
                  std::optional<Array<int64_t, 2>> labels, const Limits& limits, Kept<T> kept) {
  const GivenBoxes<T> source{rows_of<Box<T>>(boxes), int64_t(scores.shape(1))};
  run_selection(queue, source, scores.data(), labels ? labels->data() : nullptr, limits, kept);
}

void propose(const CudaQueue& queue, Array<float, 2> scores, Array<float, 3> deltas,
             Array<float, 2> anchors, Array<float, 2> image_sizes, double min_size,
             const Limits& limits, Kept<float> kept) {
  const MovedAnchors source{rows_of<Box<float>>(anchors), rows_of<Delta>(deltas),
                            image_sizes.data(), int64_t(scores.shape(1)), float(min_size)};
  run_selection(queue, source, scores.data(), nullptr, limits, kept);
}

// `grids` are in memory order.
void select_from_grids(const CudaQueue& queue, Array<float, 2> anchors,
                       std::optional<Array<int64_t, 2>> wanted, std::vector<Array<float, 4>> grids,
                       bool channels_last, int classes, std::array<int, 2> canvas,
                       std::vector<double> centre_scales, const Limits& limits, Kept<float> kept) {
  GridBoxes source{anchors.data(),
                   wanted ? wanted->data() : nullptr,
                   wanted && wanted->shape(0) > 1,
                   classes,
                   canvas[0],
                   canvas[1]};
  for (const Array<float, 4>& grid : grids) {
    const Extent cells = extent_of(grid, channels_last ? 1 : 2);
    source.add_grid(grid.data(), grid.shape(channels_last ? 3 : 1), cells.y, cells.x, channels_last,
                    centre_scales[source.grid_count]);
  }
  run_selection(queue, source, nullptr, nullptr, limits, kept);
}

Planes planes_of(const Array<float, 3>& image) {
  return {image.data(), int(image.shape(1)), int(image.shape(2))};
}

template <class Work>
void run_work(const CudaQueue& queue, const Work& work) {
  run(queue, [&](const auto& device) { compute(device, work); });
}

void shrink(const CudaQueue& queue, Array<float, 3> image, bool by_area, Array<float, 3> result) {
  run_work(queue, Shrinking{planes_of(image), planes_of(result), by_area});
}

void hog(const CudaQueue& queue, Array<float, 3> image, int cell, Array<float, 3> features) {
  const Extent cells = extent_of(features, 1);
  run_work(queue, Hog{planes_of(image), cell, cells.y, cells.x, features.data()});
}

void place_parts(const CudaQueue& queue, Array<float, 3> responses, Array<int64_t, 3> anchors,
                 Array<float, 2> costs, std::vector<std::array<int, 6>> levels, int stride,
                 int reach, Array<float, 2> sums) {
  const int64_t row_step = responses.shape(2), map_step = responses.shape(1) * row_step;
  float* next = sums.data();
  for (const auto [top, left, height, width, rows, columns] : levels) {
    run_work(queue, Placement{.responses = responses.data() + top * row_step + left,
                              .map_step = map_step,
                              .row_step = row_step,
                              .height = height,
                              .width = width,
                              .anchors = anchors.data(),
                              .costs = costs.data(),
                              .components = int(anchors.shape(0)),
                              .parts = int(anchors.shape(1)),
                              .stride = stride,
                              .reach = reach,
                              .rows = rows,
                              .columns = columns,
                              .sums = next,
                              .component_step = int64_t(sums.shape(1))});
    next += int64_t(rows) * columns;
  }
}

// Without `noconvert`, nanobind would quietly hand a kernel a temporary copy to write into.
template <class... Arguments>
void define(nb::module_& module, const char* name,
            void (*function)(const CudaQueue&, Arguments...)) {
  module.def(name, function, nb::arg().none(), (void(sizeof(Arguments)), nb::arg().noconvert())...);
}

}  // namespace
}  // namespace roiserve

NB_MODULE(_kernels, module) {
  using namespace roiserve;

  nb::enum_<Axis>(module, "Axis")
      .value("NEITHER", Axis::kNeither)
      .value("Y", Axis::kY)
      .value("X", Axis::kX);
  nb::class_<RoundedCells>(module, "RoundedCells").def(nb::init<>());
  nb::class_<WholeCells>(module, "WholeCells").def(nb::init<>());
  nb::class_<EvenSamples>(module, "EvenSamples").def(nb::init<int, bool>());
  nb::class_<GridPoints>(module, "GridPoints").def(nb::init<int>());
  nb::class_<ShiftedSamples>(module, "ShiftedSamples").def(nb::init<int, double, Axis>());
  nb::class_<Variant>(module, "Variant")
      .def(nb::init<AnyRule, std::array<int, 2>, std::vector<double>, double>());
  nb::class_<Limits>(module, "Limits").def(nb::init<float, int64_t, double, bool>());
  module.attr("MAX_SAMPLES") = kMaxSamples;
  module.attr("MAX_LEVELS") = kMaxLevels;
  module.attr("MAX_GRID") = kMaxGrid;
  module.attr("MAX_GRIDS") = kMaxGrids;

  // No overloads: trying one uses up the DLPack capsules, even if it then does not match.
  nb::module_ float32 = module.def_submodule("float32"), float64 = module.def_submodule("float64");
  define(float32, "pool", run_pooling<false, float>);
  define(float64, "pool", run_pooling<false, double>);
  define(float32, "pool_backward", run_pooling<true, float>);
  define(float64, "pool_backward", run_pooling<true, double>);
  define(float32, "select_boxes", select_boxes<float>);
  define(float64, "select_boxes", select_boxes<double>);
  define(float32, "propose", propose);
  define(float32, "select_from_grids", select_from_grids);
  define(float32, "shrink", shrink);
  define(float32, "hog", hog);
  define(float32, "place_parts", place_parts);

#ifdef ROISERVE_CUDA
  module.attr("HAS_CUDA") = true;
#else
  module.attr("HAS_CUDA") = false;
#endif
  module.def("use_torch_threads", use_torch_threads);
  module.attr("BEST_SIMD") = int(cpu::best_simd());
  module.def("limit_simd", [](int level) {
    cpu::active_simd = cpu::Simd(clamp(level, 0, int(cpu::best_simd())));
  });
}
