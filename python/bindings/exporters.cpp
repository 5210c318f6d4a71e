#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "arrays.h"
#include "kiln/export.h"
#include "paths.h"

namespace kiln::python {

void bind_exporters(nb::module_& module) {
  nb::enum_<ExportFormat>(module, "ExportFormat")
      .value("EXECUTORCH", ExportFormat::ExecuTorch)
      .value("ONNX", ExportFormat::Onnx)
      .value("LITERT", ExportFormat::LiteRT)
      .value("STABLEHLO", ExportFormat::StableHlo);
  module.def("as_exported", as_exported, ReleasesGil());
  module.def("with_max_size", with_max_size, ReleasesGil());
  module.def("is_reduced", is_reduced);
  module.def("metadata_of", metadata_of);
  module.def("has_state", has_state);
  nb::class_<OnnxOptions>(module, "OnnxOptions").def(nb::init<int, bool, bool>());
  module.def("write_onnx", with_path(write_onnx), ReleasesGil());
  nb::class_<StableHloOptions>(module, "StableHloOptions").def(nb::init<bool>());
  module.def("write_stablehlo", with_path(write_stablehlo), ReleasesGil());
  module.def("write_litert", with_path(write_litert), ReleasesGil());
}

}  // namespace kiln::python
