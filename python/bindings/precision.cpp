#include "kiln/precision.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "kiln/export.h"

namespace kiln::python {
namespace {

using Batches = std::vector<std::vector<DenseArray>>;

Program reduce(const Program& program, Precision precision, const std::string& method, const Batches& calibration,
               const Batches& examples, std::optional<double> max_error, const std::vector<ExportFormat>& formats) {
  PrecisionOptions options{.precision = precision, .method = method, .max_error = max_error};
  for (const auto& batch : calibration) options.calibration.push_back(borrow(batch));
  for (const auto& batch : examples) options.examples.push_back(borrow(batch));
  return without_gil([&] { return reduce_precision(program, options, formats); });
}

}  // namespace

void bind_precision(nb::module_& module) {
  nb::enum_<Precision>(module, "Precision")
      .value("FP32", Precision::Float32)
      .value("BF16X3", Precision::BFloat16x3)
      .value("BF16", Precision::BFloat16)
      .value("FP16", Precision::Float16)
      .value("INT8", Precision::Int8)
      .value("INT4", Precision::Int4);
  nb::class_<PrecisionError>(module, "PrecisionError")
      .def_ro("largest", &PrecisionError::largest)
      .def_ro("rms", &PrecisionError::rms)
      .def_ro("agreement", &PrecisionError::agreement)
      .def_ro("batches", &PrecisionError::batches)
      .def_ro("max_error", &PrecisionError::max_error)
      .def_ro("wider", &PrecisionError::wider);
  module.def("precision_named", precision_named);
  module.def("precision_of", [](const Program& program) { return name_of(precision_of(program)); });
  module.def("precision_error_of", precision_error_of);
  module.def("reduce_precision", reduce, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
  module.def("has_bf16_products", has_bf16_products);
}

}  // namespace kiln::python
