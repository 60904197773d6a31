// The selection operators. docs/onnx.md lists their schemas.
#include "bindings/onnxruntime/node.h"

namespace roiserve::ort {
namespace {

// A selection with its limits, and as yet no tensors.
Selection<float> limits(const Attributes& attributes, float min_score) {
  Selection<float> selection{};
  selection.iou_threshold = attributes.number("iou_threshold");
  selection.max_considered = attributes.integer("pre_nms_top_n", 1, INT32_MAX);
  selection.max_kept = attributes.integer("post_nms_top_n", 1, INT32_MAX);
  selection.min_score = min_score;
  return selection;
}

template <class Source>
void select_batch(Call& call, Selection<float> selection, const Source& source,
                  const Tensor& scores) {
  const int64_t images = scores.shape[0], kept = selection.max_kept;
  selection.images = images;
  selection.candidates = source.candidates;
  selection.scores = scores.as<float>();
  selection.max_considered = lesser(selection.max_considered, source.candidates);
  selection.kept_indices = call.output(0, {images, kept}).as<int64_t>();
  selection.kept_boxes = call.output(1, {images, kept, 4}).as<Box<float>>();
  selection.kept_scores = call.output(2, {images, kept}).as<float>();
  selection.counts = call.output(3, {images}).as<int64_t>();
  call.run([&](const auto& device) { select(device, source, selection); });
}

Kernel select_boxes(const Attributes& attributes) {
  return [limited = limits(attributes, attributes.number("min_score"))](Call& call) {
    const Tensor boxes = call.input(0, "boxes", {"N", "M", 4});
    const int64_t images = boxes.shape[0], candidates = boxes.shape[1];
    const Tensor scores = call.input(1, "scores", {images, candidates});
    Selection<float> selection = limited;
    selection.labels = call.input(2, "labels", {images, candidates}).as<int64_t>();
    select_batch(call, selection, GivenBoxes<float>{boxes.as<Box<float>>(), candidates}, scores);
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
    select_batch(call, limited, source, scores);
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
                                     .iou_threshold = iou_threshold,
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
      {"propose", {{kFloat}, {kFloat}, {kFloat}, {kFloat}}, selected, propose},
  };
}

}  // namespace roiserve::ort
