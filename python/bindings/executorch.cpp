#include "kiln/executorch.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include "arrays.h"

namespace kiln::python {

void bind_executorch(nb::module_& module) {
  nb::class_<ExecuTorchOptions>(module, "ExecuTorchOptions")
      .def(nb::init<bool, bool, bool, decltype(ExecuTorchOptions::on_stage)>());
  module.def("write_executorch", write_executorch, ReleasesGil());
  module.def("is_executorch_file", is_executorch_file);
  module.def("summarize_executorch", summarize_executorch, ReleasesGil());
  module.def("list_executorch", list_executorch, ReleasesGil());
}

}  // namespace kiln::python
