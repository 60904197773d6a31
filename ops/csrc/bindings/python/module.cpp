#include "bindings/python/module.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "cpu/simd.h"
#include "cuda/variants.h"

#ifndef ROISERVE_CUDA_VERSION  // a build without nvcc
#define ROISERVE_CUDA_VERSION 0
#define ROISERVE_CUDA_ARCHITECTURES ""
#endif

namespace roiserve::python {
namespace {

void bind_variants(nb::module_& module) {
  module.def("variants", [] {
    std::map<std::string, std::vector<std::string>> names;
    for (const cuda::Variants* kernel : cuda::kTunedKernels) names[kernel->kernel] = kernel->names;
    return names;
  });
  module.def("use_variant", [](const std::string& kernel_name, const std::string& name) {
    for (cuda::Variants* kernel : cuda::kTunedKernels) {
      if (kernel->kernel == kernel_name) return kernel->use(name);
    }
    throw std::invalid_argument(kernel_name + " has no variants");
  });
}

}  // namespace
}  // namespace roiserve::python

NB_MODULE(_kernels, module) {
  using namespace roiserve;
  using namespace roiserve::python;

  module.def("connect_to_torch", connect_to_torch);
  bind_pooling(module);
  bind_selection(module);
  bind_deform_conv(module);
  bind_parts(module);
  bind_serving(module);
  bind_variants(module);

#ifdef ROISERVE_CUDA
  module.attr("HAS_CUDA") = true;
#else
  module.attr("HAS_CUDA") = false;
#endif
  module.attr("CUDA_VERSION") = ROISERVE_CUDA_VERSION;              // the major one, such as 13
  module.attr("CUDA_ARCHITECTURES") = ROISERVE_CUDA_ARCHITECTURES;  // such as "75-real 90"
#ifdef ROISERVE_EMULATED
  module.def("emulate_cuda", [](bool on) { emulates_cuda = on; });
#endif
  module.def("scratch_bytes_requested", scratch_bytes_requested);
  module.attr("BEST_SIMD") = int(cpu::best_simd());
  module.def("limit_simd", [](int level) {
    cpu::active_simd = cpu::Simd(clamp(level, 0, int(cpu::best_simd())));
  });
}
