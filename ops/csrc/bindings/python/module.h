// The parts of the Python module `roiserve_ops._kernels`. Every function takes a tensor first, and
// runs on that tensor's device.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/tensor.h"

namespace roiserve::python {

namespace nb = nanobind;

void bind_pooling(nb::module_& module);
void bind_selection(nb::module_& module);
void bind_deform_conv(nb::module_& module);
void bind_parts(nb::module_& module);
void bind_serving(nb::module_& module);

// Binds a function of positional arguments, any of whose optional ones may be None.
template <class... Arguments>
void define(nb::module_& module, const char* name, void (*function)(Arguments...)) {
  module.def(name, function, (void(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace roiserve::python
