// The kernels that end in non-maximum suppression.
#include "bindings/python/module.h"

namespace roiserve::python {
namespace {

struct Limits {
  float min_score;
  int64_t max_considered;
  double threshold;
  bool by_cover;
};

// Indices, boxes, scores and counts.
using Kept = std::array<Tensor, 4>;

// For any T x, `x > result` exactly when `x > threshold`.
template <class T>
T rounded_down(double threshold) {
  return T(threshold) > threshold ? std::nextafter(T(threshold), T(-INFINITY)) : T(threshold);
}

template <class T>
Selection<T> describe_selection(int64_t candidates, const float* scores, const int64_t* labels,
                                const Limits& limits, const Kept& kept) {
  const auto& [indices, boxes, kept_scores, counts] = kept;
  return {.images = indices.size(0),
          .candidates = candidates,
          .scores = scores,
          .labels = labels,
          .min_score = limits.min_score,
          .max_considered = lesser(limits.max_considered, candidates),
          .max_kept = indices.size(1),
          .overlap = {rounded_down<T>(limits.threshold), limits.by_cover},
          .kept_indices = indices.data<int64_t>(),
          .kept_boxes = boxes.rows<Box<T>, T>(),
          .kept_scores = kept_scores.data<float>(),
          .counts = counts.data<int64_t>()};
}

template <class Source>
void run_selection(const Source& source, const float* scores, const int64_t* labels,
                   const Limits& limits, const Kept& kept) {
  const auto selection =
      describe_selection<typename Source::Scalar>(source.candidates, scores, labels, limits, kept);
  run(kept[0].device(), [&](const auto& device) { select(device, source, selection); });
}

void select_boxes(Tensor boxes, Tensor scores, std::optional<Tensor> labels, const Limits& limits,
                  Kept kept) {
  const auto in_precision = [&]<class T>(T) {
    const GivenBoxes<T> source{boxes.rows<Box<T>, T>(), scores.size(1)};
    run_selection(source, scores.data<float>(), labels ? labels->data<int64_t>() : nullptr, limits,
                  kept);
  };
  boxes.holds<double>() ? in_precision(double{}) : in_precision(float{});
}

void soft_select_boxes(Tensor boxes, Tensor scores, std::optional<Tensor> labels,
                       const Limits& limits, float sigma, float min_decayed_score, Kept kept) {
  const GivenBoxes<float> source{boxes.rows<Box<float>, float>(), scores.size(1)};
  const auto selection =
      describe_selection<float>(source.candidates, scores.data<float>(),
                                labels ? labels->data<int64_t>() : nullptr, limits, kept);
  const ScoreDecay decay{float(limits.threshold), sigma, min_decayed_score};
  run(boxes.device(), [&](const auto& device) { soft_select(device, source, selection, decay); });
}

void propose(Tensor scores, Tensor deltas, Tensor anchors, Tensor image_sizes, double min_size,
             const Limits& limits, Kept kept) {
  const MovedAnchors source{anchors.rows<Box<float>, float>(), deltas.rows<Delta, float>(),
                            image_sizes.data<float>(), scores.size(1), float(min_size)};
  run_selection(source, scores.data<float>(), nullptr, limits, kept);
}

void propose_by_level(Tensor image_sizes, std::vector<Tensor> scores, std::vector<Tensor> deltas,
                      std::vector<Tensor> anchors, double min_size, const Limits& limits,
                      Kept kept) {
  PyramidAnchors source;
  for (size_t level = 0; level < scores.size(); ++level) {
    source.add_level({anchors[level].rows<Box<float>, float>(), deltas[level].rows<Delta, float>(),
                      image_sizes.data<float>(), scores[level].size(1), float(min_size)},
                     scores[level].data<float>());
  }
  run_selection(source, nullptr, nullptr, limits, kept);
}

void select_from_grids(Tensor anchors, std::optional<Tensor> wanted, std::vector<Tensor> grids,
                       bool channels_last, int classes, std::array<int, 2> canvas,
                       std::vector<double> centre_scales, const Limits& limits, Kept kept) {
  GridBoxes source{anchors.data<float>(),
                   wanted ? wanted->data<int64_t>() : nullptr,
                   wanted && wanted->size(0) > 1,
                   classes,
                   canvas[0],
                   canvas[1]};
  for (const Tensor& grid : grids) {
    const Extent cells = grid.extent(2);
    source.add_grid(grid.data<float>(channels_last), grid.size(1), cells.y, cells.x, channels_last,
                    centre_scales[source.grid_count]);
  }
  run_selection(source, nullptr, nullptr, limits, kept);
}

}  // namespace

void bind_selection(nb::module_& module) {
  nb::class_<Limits>(module, "Limits").def(nb::init<float, int64_t, double, bool>());
  module.attr("MAX_GRIDS") = kMaxGrids;
  module.attr("MAX_PROPOSAL_LEVELS") = kMaxProposalLevels;
  define(module, "select_boxes", select_boxes);
  define(module, "soft_select_boxes", soft_select_boxes);
  define(module, "propose", propose);
  define(module, "propose_by_level", propose_by_level);
  define(module, "select_from_grids", select_from_grids);
}

}  // namespace roiserve::python
