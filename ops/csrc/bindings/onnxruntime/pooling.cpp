// The pooling operators. docs/onnx.md lists their schemas.
#include "bindings/onnxruntime/node.h"

namespace roiserve::ort {
namespace {

struct Pooler {
  AnyRule rule;
  Extent bins;
  std::vector<float> scales;
  Extent groups = {1, 1};
  bool with_argmax = false;
  double min_cells = 0;  // above 0 for a pyramid, whose maps come last
  bool deforms_pyramid = false;

  void operator()(Call& call) const {
    const bool pyramid = min_cells > 0;
    const Tensor boxes = call.input(pyramid ? 0 : 1, "boxes", {"K", 5});
    Pooling<float> pooling{.images = 0,
                           .boxes = boxes.shape[0],
                           .depth = 0,
                           .bins = bins,
                           .groups = groups,
                           .channels_last = false,
                           .rois = boxes.as<Roi<float>>(),
                           .pooled = nullptr};
    if (pyramid) {
      const size_t first = deforms_pyramid ? 2 : 1;
      require(call.input_count() == first + scales.size(),
              "inputs must hold one tensor for each of spatial_scales");
      for (size_t level = 0; level < scales.size(); ++level) {
        add_maps(pooling, call, first + level, "inputs[" + std::to_string(level) + "]");
      }
      if (deforms_pyramid) {
        add_offsets(pooling, call.input(1, "offset", {pooling.boxes, 2, bins.y, bins.x}));
      }
    } else {
      add_maps(pooling, call, 0, "input");
      add_offsets(pooling,
                  call.input(2, "offset", {pooling.boxes, "2 * classes", "rows", "columns"}));
    }

    const std::vector<int64_t> shape{pooling.boxes, pooling.depth, bins.y, bins.x};
    pooling.pooled = call.output(0, shape).as<float>();
    if (with_argmax) pooling.argmax = call.output(1, shape).as<int32_t>();
    call.run([&](const auto& device) { pool(device, rule, pooling); });
  }

  void add_maps(Pooling<float>& pooling, Call& call, size_t index, const std::string& name) const {
    const Tensor maps = pooling.level_count == 0
                            ? call.input(index, name, {"N", "C", "H", "W"})
                            : call.input(index, name, {pooling.images, pooling.depth, "H", "W"});
    require(maps.present, name + " is missing");
    const int64_t channels = maps.shape[1], rows = maps.shape[2], columns = maps.shape[3];
    require(channels > 0 && rows > 0 && columns > 0,
            name + " must have channels, rows and columns");
    require(rows <= INT32_MAX / columns, name + " must have fewer than 2**31 cells in a map");
    require(channels % groups.area() == 0, name + " has " + std::to_string(channels) +
                                               " channels, which is not a multiple of the " +
                                               std::to_string(groups.area()) +
                                               " score maps that each output channel needs");
    pooling.images = maps.shape[0];
    pooling.depth = channels / groups.area();
    pooling.add_level(maps.as<float>(), {int(rows), int(columns)}, scales[pooling.level_count],
                      min_cells);
  }

  static void add_offsets(Pooling<float>& pooling, const Tensor& offset) {
    if (!offset.present) return;
    const int64_t channels = offset.shape[1], rows = offset.shape[2], columns = offset.shape[3];
    require(channels > 0 && channels % 2 == 0 && pooling.depth % (channels / 2) == 0,
            "offset must have 2 channels for each class, and the classes must divide the " +
                std::to_string(pooling.depth) + " output channels");
    require(lesser(rows, columns) > 0 && greater(rows, columns) <= kMaxGrid,
            "offset must have 1 to " + std::to_string(kMaxGrid) + " rows and columns");
    pooling.offsets = offset.as<float>();
    pooling.classes = channels / 2;
    pooling.parts = {int(rows), int(columns)};
  }
};

Pooler pooler(const Attributes& attributes, const AnyRule& rule, Extent groups = {1, 1}) {
  return {rule, attributes.grid("output_size"), {attributes.positive("spatial_scale")}, groups};
}

EvenSamples even_samples(const Attributes& attributes, bool aligned) {
  return {attributes.integer("sampling_ratio", INT32_MIN, kMaxSamples), aligned};
}

template <bool WithArgmax>
Kernel roi_pool(const Attributes& attributes) {
  Pooler result = pooler(attributes, RoundedCells{});
  result.with_argmax = WithArgmax;
  return result;
}

Kernel roi_align(const Attributes& attributes) {
  return pooler(attributes, even_samples(attributes, attributes.integer("aligned", 0, 1)));
}

template <bool Deforms>
Kernel pyramid_roi_align(const Attributes& attributes) {
  const std::vector<float> scales = attributes.numbers("spatial_scales");
  require(!scales.empty() && scales.size() <= kMaxLevels,
          "spatial_scales must hold 1 to " + std::to_string(kMaxLevels) + " numbers");
  float finer = 0x1p31f;
  for (const float scale : scales) {
    require(0 < scale && scale < finer, "spatial_scales must be above 0, and fall: finest first");
    finer = scale;
  }
  return Pooler{.rule = even_samples(attributes, attributes.integer("aligned", 0, 1)),
                .bins = attributes.grid("output_size"),
                .scales = scales,
                .min_cells = std::ldexp(double(attributes.positive("canonical_scale")),
                                        -attributes.integer("canonical_level", 0, 30)),
                .deforms_pyramid = Deforms};
}

Kernel roi_align_grid(const Attributes& attributes) {
  const bool average = attributes.integer("average", 0, 1);
  attributes.grid("output_size", average ? 1 : 2);  // a grid needs a point on each edge
  return pooler(attributes, GridPoints{average ? 2 : 1});
}

Kernel ps_roi_pool(const Attributes& attributes) {
  return pooler(attributes, WholeCells{}, attributes.grid("group_size"));
}

Kernel ps_roi_align(const Attributes& attributes) {
  return pooler(attributes, even_samples(attributes, true), attributes.grid("output_size"));
}

Kernel deform_ps_roi_pool(const Attributes& attributes) {
  const ShiftedSamples rule{attributes.integer("samples_per_part", 1, kMaxSamples),
                            attributes.number("trans_std"), Axis::kNeither};
  require(is_finite(rule.trans_std), "trans_std must be finite");
  return pooler(attributes, rule, attributes.grid("group_size"));
}

}  // namespace

std::vector<Operator> pooling_operators() {
  const std::vector<Operator::Input> two = {{kFloat}, {kFloat}};
  return {
      {"roi_pool", two, {kFloat}, roi_pool<false>},
      {"roi_pool_with_argmax", two, {kFloat, kInt32}, roi_pool<true>},
      {"roi_align", two, {kFloat}, roi_align},
      {"pyramid_roi_align", {{kFloat}, {kFloat, kVariadic}}, {kFloat}, pyramid_roi_align<false>},
      {"deform_pyramid_roi_align",
       {{kFloat}, {kFloat}, {kFloat, kVariadic}},
       {kFloat},
       pyramid_roi_align<true>},
      {"roi_align_grid", two, {kFloat}, roi_align_grid},
      {"ps_roi_pool", two, {kFloat}, ps_roi_pool},
      {"ps_roi_align", two, {kFloat}, ps_roi_align},
      {"deform_ps_roi_pool",
       {{kFloat}, {kFloat}, {kFloat, kOptional}},
       {kFloat},
       deform_ps_roi_pool},
  };
}

}  // namespace roiserve::ort
