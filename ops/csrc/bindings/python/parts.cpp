// The kernels of a deformable part model.
#include "bindings/python/module.h"
#include "cpu/mosaic.h"

namespace roiserve::python {
namespace {

Planes planes_of(const Tensor& image) {
  return {image.data<float>(), int(image.size(1)), int(image.size(2))};
}

template <class Work>
void run_work(const Tensor& input, const Work& work) {
  run(input.device(), [&](const auto& device) { compute(device, work); });
}

void shrink(Tensor image, bool by_area, Tensor result) {
  run_work(image, Shrinking{planes_of(image), planes_of(result), by_area});
}

void hog(Tensor image, int cell, Tensor features) {
  const Extent cells = features.extent(1);
  run_work(image, Hog{planes_of(image), cell, cells.y, cells.x, features.data<float>()});
}

void hog_in_mosaic(Tensor image, int cell, std::array<int, 4> place, Tensor mosaic) {
  const auto [top, left, rows, columns] = place;
  const Extent whole = mosaic.extent(1);
  float* const corner = mosaic.data<float>() + int64_t(top) * whole.x + left;
  const cpu::HogInMosaic level{{planes_of(image), cell, rows, columns, corner}, whole.y, whole.x};
  nb::gil_scoped_release unlocked;
  compute(torch_threads(), level);
}

void place_parts(Tensor responses, Tensor anchors, Tensor costs,
                 std::vector<std::array<int, 6>> levels, int stride, int reach, Tensor sums) {
  const int64_t row_step = responses.size(2), map_step = responses.size(1) * row_step;
  float* next = sums.data<float>();
  for (const auto [top, left, height, width, rows, columns] : levels) {
    run_work(responses, Placement{.responses = responses.data<float>() + top * row_step + left,
                                  .map_step = map_step,
                                  .row_step = row_step,
                                  .height = height,
                                  .width = width,
                                  .anchors = anchors.data<int64_t>(),
                                  .costs = costs.data<float>(),
                                  .components = int(anchors.size(0)),
                                  .parts = int(anchors.size(1)),
                                  .stride = stride,
                                  .reach = reach,
                                  .rows = rows,
                                  .columns = columns,
                                  .sums = next,
                                  .component_step = sums.size(1)});
    next += int64_t(rows) * columns;
  }
}

}  // namespace

void bind_parts(nb::module_& module) {
  define(module, "shrink", shrink);
  define(module, "hog", hog);
  define(module, "hog_in_mosaic", hog_in_mosaic);
  define(module, "place_parts", place_parts);
}

}  // namespace roiserve::python
