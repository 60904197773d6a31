// The kernels that only the server uses: resizing a batch, a convolution, and what follows one.
#include "bindings/python/module.h"
#include "cpu/bytes.h"
#include "cpu/winograd.h"
#include "cpu/winograd_bytes.h"

namespace roiserve::python {
namespace {

using Colours = std::array<float, 3>;

// In the order of `roiserve_ops._resizing.Arithmetic`.
constexpr std::array<AnyArithmetic, 3> kArithmetics = {FloatArithmetic{}, PillowArithmetic{},
                                                       OpenCvArithmetic{}};

void resize_batch(Tensor staging, int arithmetic, Colours mean, Colours std, float border,
                  Tensor canvases) {
  with_stored_type(canvases, [&]<class Stored>(Stored) {
    const Resizing<Stored> resizing{.staging = staging.data<uint8_t>(),
                                    .mean = {mean[0], mean[1], mean[2]},
                                    .std = {std[0], std[1], std[2]},
                                    .border = border,
                                    .canvases = canvases.data<Stored>(/*channels_last=*/true),
                                    .images = int(canvases.size(0)),
                                    .height = int(canvases.size(2)),
                                    .width = int(canvases.size(3))};
    const auto kernel = [&](const auto& device) {
      resize(device, kArithmetics.at(arithmetic), resizing);
    };
    if constexpr (std::is_same_v<Stored, float>) {
      run(staging.device(), kernel);
    } else {
      run_on_cuda(staging.device(), kernel);
    }
  });
}

void run_epilogue(Tensor maps, Tensor bias, std::optional<Tensor> skip, float slope) {
  with_stored_type(maps, [&]<class Stored>(Stored) {
    const cuda::Epilogue<Stored> epilogue{
        .maps = maps.data<Stored>(/*channels_last=*/true),
        .bias = bias.data<Stored>(),
        .skip = skip ? skip->data<Stored>(/*channels_last=*/true) : nullptr,
        .slope = slope,
        .cells = maps.size(0) * maps.size(2) * maps.size(3),
        .channels = int(maps.size(1))};
    run_on_cuda(maps.device(), [&](const auto& stream) { finish_convolution(stream, epilogue); });
  });
}

void winograd(Tensor input, Tensor filters, Tensor bias, float slope, Tensor output) {
  const cpu::Winograd convolution{.input = input.data<float>(/*channels_last=*/true),
                                  .filters = filters.data<float>(),
                                  .bias = bias.data<float>(),
                                  .output = output.data<float>(/*channels_last=*/true),
                                  .slope = slope,
                                  .inputs = input.size(1),
                                  .outputs = output.size(1),
                                  .tiles = {input.size(0), input.size(2), input.size(3)}};
  nb::gil_scoped_release unlocked;
  compute(torch_threads(), convolution);
}

void winograd_bytes(Tensor input, Tensor filters, Tensor scales, Tensor shifts,
                    int input_zero_point, float gain, float lowest, Tensor output) {
  const cpu::WinogradBytes convolution{.input = input.data<uint8_t>(/*channels_last=*/true),
                                       .filters = filters.data<int16_t>(),
                                       .scales = scales.data<float>(),
                                       .shifts = shifts.data<float>(),
                                       .output = output.data<uint8_t>(/*channels_last=*/true),
                                       .input_zero_point = input_zero_point,
                                       .gain = gain,
                                       .lowest = lowest,
                                       .inputs = input.size(1),
                                       .outputs = output.size(1),
                                       .tiles = {input.size(0), input.size(2), input.size(3)}};
  nb::gil_scoped_release unlocked;
  compute(torch_threads(), convolution);
}

void quantise(Tensor maps, float scale, int zero_point, Tensor bytes) {
  const cpu::Quantising quantising{.values = maps.data<float>(/*channels_last=*/true),
                                   .bytes = bytes.data<uint8_t>(/*channels_last=*/true),
                                   .count = maps.size(0) * maps.size(1) * maps.extent(2).area(),
                                   .scale = scale,
                                   .zero_point = zero_point};
  nb::gil_scoped_release unlocked;
  compute(torch_threads(), quantising);
}

}  // namespace

void bind_serving(nb::module_& module) {
  define(module, "resize_batch", resize_batch);
  define(module, "finish_convolution", run_epilogue);
  define(module, "quantise", quantise);
  define(module, "winograd", winograd);
  define(module, "winograd_bytes", winograd_bytes);
}

}  // namespace roiserve::python
