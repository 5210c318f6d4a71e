#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "kiln/interrupt.h"
#include "paths.h"

namespace kiln::python {
namespace {

// PyTorch is loaded only now, so a file whose operators all have rules compiles without it.
std::optional<std::string> ask_pytorch(const std::string& call) {
  const nb::gil_scoped_acquire held;
  try {
    const nb::object answer = nb::module_::import_("torchkiln.capture.decompose").attr("decompose")(call);
    return answer.is_none() ? std::nullopt : std::optional(nb::cast<std::string>(answer));
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) throw Interrupted();  // NOLINT(bugprone-std-exception-baseclass)
    if (!error.matches(PyExc_ImportError)) throw;
    throw UnsupportedError("Kiln has no rule for it; install PyTorch, which may be able to decompose it");
  }
}

}  // namespace

void bind_compiler(nb::module_& module) {
  set_decomposer(ask_pytorch);
  nb::class_<ExportedMethod>(module, "ExportedMethod")
      .def(nb::init<std::string, std::string>())
      .def(
          "borrow_weight",
          [](ExportedMethod& method, const std::string& name, const AnyArray& array) {
            method.weights[name] = borrow_weight(array);
          },
          nb::keep_alive<1, 3>())
      .def(
          "renamed",
          [](ExportedMethod method, std::string name) {
            method.name = std::move(name);
            return method;
          },
          nb::keep_alive<0, 1>())
      .def_rw("symbol_names", &ExportedMethod::symbol_names)
      .def_rw("positional_parameters", &ExportedMethod::positional_parameters);
  nb::class_<CompileOptions>(module, "CompileOptions")
      .def(nb::init<RunOptions>())
      .def_rw("metadata", &CompileOptions::metadata)
      .def_rw("seed", &CompileOptions::seed)
      .def_rw("on_stage", &CompileOptions::on_stage);
  module.def("compile", compile, ReleasesGil());
  module.def("compile_file", with_path(compile_file), ReleasesGil());
  module.def("supported_operators", supported_operators);
}

}  // namespace kiln::python
