// Deformable convolution on a CPU. On CUDA, `roiserve_ops` calls torchvision's.
#include "bindings/python/module.h"

namespace roiserve::python {
namespace {

using Pair = std::array<int, 2>;

void deform_conv(Tensor input, Tensor offset, Tensor weight, Tensor bias,
                 std::optional<Tensor> mask, bool channels_last, bool weight_channels_last,
                 Pair stride, Pair padding, Pair dilation, Tensor output) {
  // Checked here, since in a fake it would bound a dynamic size.
  if (greater(input.size(2) * input.size(3), output.size(2) * output.size(3)) > INT32_MAX) {
    throw std::invalid_argument("input and its result must have fewer than 2**31 cells in a map");
  }
  const DeformConv conv{.input = input.data<float>(channels_last),
                        .offset = offset.data<float>(channels_last),
                        .mask = mask ? mask->data<float>(channels_last) : nullptr,
                        .weight = weight.data<float>(weight_channels_last),
                        .bias = bias.data<float>(),
                        .output = output.data<float>(channels_last),
                        .channels_last = channels_last,
                        .weight_channels_last = weight_channels_last,
                        .images = input.size(0),
                        .inputs = input.size(1),
                        .outputs = output.size(1),
                        .groups = input.size(1) / weight.size(1),
                        .offset_groups = offset.size(1) / (2 * weight.extent(2).area()),
                        .input_cells = input.extent(2),
                        .output_cells = output.extent(2),
                        .kernel = weight.extent(2),
                        .stride = {stride[0], stride[1]},
                        .padding = {padding[0], padding[1]},
                        .dilation = {dilation[0], dilation[1]}};
  nb::gil_scoped_release unlocked;
  compute(torch_threads(), conv);
}

}  // namespace

void bind_deform_conv(nb::module_& module) { define(module, "deform_conv", deform_conv); }

}  // namespace roiserve::python
