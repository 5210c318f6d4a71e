#include "kiln/executorch.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include "arrays.h"
#include "paths.h"

namespace kiln::python {

void bind_executorch(nb::module_& module) {
  nb::class_<ExecuTorchOptions>(module, "ExecuTorchOptions")
      .def(nb::init<bool, bool, bool, decltype(ExecuTorchOptions::on_stage)>());
  module.def("write_executorch", with_path(write_executorch), ReleasesGil());
  module.def("is_executorch_file", with_path(is_executorch_file));
  module.def("summarize_executorch", with_path(summarize_executorch), ReleasesGil());
  module.def("list_executorch", with_path(list_executorch), ReleasesGil());
}

}  // namespace kiln::python
