// Deformable convolution. docs/onnx.md lists its schema.
#include "bindings/onnxruntime/node.h"

namespace roiserve::ort {
namespace {

int64_t output_side(int64_t cells, int64_t kernel, int stride, int padding, int dilation) {
  const int64_t room = cells + 2 * padding - dilation * (kernel - 1) - 1;
  require(room >= 0, "input is smaller than the kernel, even with its padding");
  return room / stride + 1;
}

Extent map_extent(int64_t rows, int64_t columns) {
  require(rows <= INT32_MAX / columns,
          "input and its result must have fewer than 2**31 cells in a map");
  return {int(rows), int(columns)};
}

void add_input_and_weight(DeformConv& conv, Call& call) {
  const Tensor input = call.input(0, "input", {"N", "C", "H", "W"});
  const Tensor weight = call.input(2, "weight", {"outputs", "C / groups", "rows", "columns"});
  const auto &maps = input.shape, &filters = weight.shape;
  require(maps[1] > 0 && maps[2] > 0 && maps[3] > 0, "input must have channels, rows and columns");
  require(lesser(filters[2], filters[3]) > 0 && greater(filters[2], filters[3]) <= kMaxGrid,
          "weight must have 1 to " + std::to_string(kMaxGrid) + " rows and columns");
  require(filters[0] > 0 && filters[1] > 0 && maps[1] % filters[1] == 0 &&
              filters[0] % (maps[1] / filters[1]) == 0,
          "weight must divide the " + std::to_string(maps[1]) +
              " input channels, and its own outputs, into equal groups");
  conv.input = input.as<float>();
  conv.weight = weight.as<float>();
  conv.images = maps[0];
  conv.inputs = maps[1];
  conv.outputs = filters[0];
  conv.groups = maps[1] / filters[1];
  conv.kernel = {int(filters[2]), int(filters[3])};
  conv.input_cells = map_extent(maps[2], maps[3]);
  conv.output_cells =
      map_extent(output_side(maps[2], filters[2], conv.stride.y, conv.padding.y, conv.dilation.y),
                 output_side(maps[3], filters[3], conv.stride.x, conv.padding.x, conv.dilation.x));
}

void add_offset_and_mask(DeformConv& conv, Call& call) {
  const auto [rows, columns] = conv.output_cells;
  const Tensor offset = call.input(1, "offset", {conv.images, "channels", rows, columns});
  const int64_t channels = offset.shape[1];
  conv.offset_groups = channels / (2 * conv.taps());
  require(
      channels > 0 && channels % (2 * conv.taps()) == 0 && conv.inputs % conv.offset_groups == 0,
      "offset must have " + std::to_string(2 * conv.taps()) +
          " channels for each offset group, and the groups must divide the " +
          std::to_string(conv.inputs) + " input channels");
  conv.offset = offset.as<float>();
  conv.mask = call.input(4, "mask", {conv.images, channels / 2, rows, columns}).as<float>();
}

Kernel deform_conv2d(const Attributes& attributes) {
  DeformConv settings{};
  settings.stride = attributes.grid("stride");
  settings.padding = attributes.grid("padding", 0);
  settings.dilation = attributes.grid("dilation");
  return [settings](Call& call) {
    DeformConv conv = settings;
    add_input_and_weight(conv, call);
    add_offset_and_mask(conv, call);
    conv.bias = call.input(3, "bias", {conv.outputs}).as<float>();
    const auto [rows, columns] = conv.output_cells;
    conv.output = call.output(0, {conv.images, conv.outputs, rows, columns}).as<float>();
    call.run([&](const auto& device) { compute(device, conv); });
  };
}

}  // namespace

std::vector<Operator> convolution_operators() {
  return {{"deform_conv2d",
           {{kFloat}, {kFloat}, {kFloat}, {kFloat}, {kFloat, kOptional}},
           {kFloat},
           deform_conv2d}};
}

}  // namespace roiserve::ort
