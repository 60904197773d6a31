// The selection operators. docs/onnx.md lists their schemas.
#include "bindings/onnxruntime/node.h"

namespace roiserve::ort {
namespace {

// A selection with its limits, and as yet no tensors.
Selection<float> limits(const Attributes& attributes, float min_score) {
  Selection<float> selection{};
  selection.overlap.threshold = attributes.number("iou_threshold");
  selection.max_considered = attributes.integer("pre_nms_top_n", 1, INT32_MAX);
  selection.max_kept = attributes.integer("post_nms_top_n", 1, INT32_MAX);
  selection.min_score = min_score;
  return selection;
}

void add_scores_and_results(Selection<float>& selection, Call& call, int64_t images,
                            int64_t candidates, const float* scores) {
  const int64_t kept = selection.max_kept;
  selection.images = images;
  selection.candidates = candidates;
  selection.scores = scores;
  selection.max_considered = lesser(selection.max_considered, candidates);
  selection.kept_indices = call.output(0, {images, kept}).as<int64_t>();
  selection.kept_boxes = call.output(1, {images, kept, 4}).as<Box<float>>();
  selection.kept_scores = call.output(2, {images, kept}).as<float>();
  selection.counts = call.output(3, {images}).as<int64_t>();
}

template <class Source>
void select_batch(Call& call, Selection<float> selection, const Source& source, int64_t images,
                  const float* scores) {
  add_scores_and_results(selection, call, images, source.candidates, scores);
  call.run([&](const auto& device) { select(device, source, selection); });
}

// Completes a selection whose inputs are boxes, scores and labels, and returns its source.
GivenBoxes<float> add_given_boxes(Selection<float>& selection, Call& call) {
  const Tensor boxes = call.input(0, "boxes", {"N", "M", 4});
  const int64_t images = boxes.shape[0], candidates = boxes.shape[1];
  const Tensor scores = call.input(1, "scores", {images, candidates});
  selection.labels = call.input(2, "labels", {images, candidates}).as<int64_t>();
  add_scores_and_results(selection, call, images, candidates, scores.as<float>());
  return {boxes.as<Box<float>>(), candidates};
}

Kernel select_boxes(const Attributes& attributes) {
  return [limited = limits(attributes, attributes.number("min_score"))](Call& call) {
    Selection<float> selection = limited;
    const GivenBoxes<float> source = add_given_boxes(selection, call);
    call.run([&](const auto& device) { select(device, source, selection); });
  };
}

Kernel soft_select_boxes(const Attributes& attributes) {
  const ScoreDecay decay{attributes.number("iou_threshold"), attributes.non_negative("sigma"),
                         attributes.non_negative("min_decayed_score")};
  return [decay, limited = limits(attributes, attributes.number("min_score"))](Call& call) {
    Selection<float> selection = limited;
    const GivenBoxes<float> source = add_given_boxes(selection, call);
    call.run([&](const auto& device) { soft_select(device, source, selection, decay); });
  };
}

Kernel propose(const Attributes& attributes) {
  const float min_size = attributes.number("min_size");
  return [min_size, limited = limits(attributes, -INFINITY)](Call& call) {
    const Tensor scores = call.input(0, "scores", {"N", "M"});
    const int64_t images = scores.shape[0], candidates = scores.shape[1];
    const Tensor deltas = call.input(1, "deltas", {images, candidates, 4});
    const Tensor anchors = call.input(2, "anchors", {candidates, 4});
    const Tensor sizes = call.input(3, "image_sizes", {images, 2});
    const MovedAnchors source{anchors.as<Box<float>>(), deltas.as<Delta>(), sizes.as<float>(),
                              candidates, min_size};
    select_batch(call, limited, source, images, scores.as<float>());
  };
}

Kernel select_from_grids(const Attributes& attributes) {
  const Extent canvas = attributes.grid("canvas");
  const std::vector<float> scales = attributes.numbers("centre_scales");
  require(!scales.empty() && scales.size() <= kMaxGrids,
          "centre_scales must have from 1 to 8 numbers");
  return
      [canvas, scales, limited = limits(attributes, attributes.number("min_score"))](Call& call) {
        const Tensor anchors = call.input(0, "anchors", {"A", 2});
        const Tensor wanted = call.input(1, "wanted", {"N or 1", "classes"});
        const int64_t classes = wanted.shape[1], fields = GridBoxes::kFirstClass + classes;
        require(classes > 0 && fields < INT32_MAX, "wanted must have a column for each class");
        require(call.input_count() == 2 + scales.size(),
                "grids must hold one tensor for each of centre_scales");
        GridBoxes source{anchors.as<float>(),
                         wanted.as<int64_t>(),
                         wanted.shape[0] > 1,
                         int(classes),
                         canvas.y,
                         canvas.x};
        const int64_t images = call.input(2, "grids[0]", {"N", "C", "H", "W"}).shape.at(0);
        require(wanted.shape[0] == 1 || wanted.shape[0] == images,
                "wanted must have one row, or one an image");
        for (size_t index = 0; index < scales.size(); ++index) {
          const std::string name = "grids[" + std::to_string(index) + "]";
          const Tensor grid = call.input(2 + index, name, {images, "C", "H", "W"});
          require(grid.present && grid.shape[1] % fields == 0,
                  name + " must have 5 + classes channels for each anchor");
          const double values = double(grid.shape[1]) * grid.shape[2] * grid.shape[3];
          require(values > 0 && values < INT32_MAX / kMaxGrids,
                  name + " must have from 1 to 2**28 values an image");
          source.add_grid(grid.as<float>(), grid.shape[1], grid.shape[2], grid.shape[3], false,
                          scales[index]);
        }
        require(source.anchor_count == anchors.shape[0],
                "anchors must have a row for each anchor of the grids");
        select_batch(call, limited, source, images, nullptr);
      };
}

// The result is padded to the number of boxes, since its true size is known only on the device.
Kernel nms(const Attributes& attributes) {
  return [iou_threshold = attributes.number("iou_threshold")](Call& call) {
    const Tensor boxes = call.input(0, "boxes", {"M", 4});
    const int64_t count = boxes.shape[0];
    const Selection<float> selection{.images = 1,
                                     .candidates = count,
                                     .scores = call.input(1, "scores", {count}).as<float>(),
                                     .labels = call.input(2, "idxs", {count}).as<int64_t>(),
                                     .min_score = -INFINITY,
                                     .max_considered = count,
                                     .max_kept = count,
                                     .overlap = {iou_threshold},
                                     .kept_indices = call.output(0, {count}).as<int64_t>(),
                                     .kept_boxes = call.scratch<Box<float>>(count),
                                     .kept_scores = call.scratch<float>(count),
                                     .counts = call.scratch<int64_t>(1)};
    const GivenBoxes<float> source{boxes.as<Box<float>>(), count};
    call.run([&](const auto& device) { select(device, source, selection); });
  };
}

}  // namespace

std::vector<Operator> selection_operators() {
  const std::vector<Operator::Input> labelled = {{kFloat}, {kFloat}, {kInt64, kOptional}};
  const std::vector<ElementType> selected = {kInt64, kFloat, kFloat, kInt64};
  return {
      {"nms", labelled, {kInt64}, nms},
      {"select_boxes", labelled, selected, select_boxes},
      {"soft_select_boxes", labelled, selected, soft_select_boxes},
      {"propose", {{kFloat}, {kFloat}, {kFloat}, {kFloat}}, selected, propose},
      {"select_from_grids", {{kFloat}, {kInt64}, {kFloat, kVariadic}}, selected, select_from_grids},
  };
}

}  // namespace roiserve::ort
