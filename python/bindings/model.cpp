#include "kiln/model.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "paths.h"

namespace kiln::python {
namespace {

// Each method keeps alive the arrays that its weights lie in.
Model over_methods(const nb::sequence& methods, const CompileOptions& options) {
  const auto exported = nb::cast<std::vector<ExportedMethod>>(methods);
  const std::shared_ptr<void> owner(new nb::tuple(methods), [](nb::tuple* held) {
    const nb::gil_scoped_acquire acquired;
    delete held;
  });
  const nb::gil_scoped_release released;
  return Model::from_methods(exported, options, owner);
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def(nb::init<const Program&>())
      .def_static("from_methods", over_methods)
      .def_static("from_file", with_path(&Model::from_file), ReleasesGil())
      .def("with_loss", &Model::with_loss, ReleasesGil())
      .def("for_inference", &Model::for_inference, ReleasesGil())
      .def("with_gradients", &Model::with_gradients, ReleasesGil())
      .def("with_optimizer", &Model::with_optimizer, ReleasesGil())
      .def("to_program", &Model::to_program, ReleasesGil())
      .def("methods", &Model::methods)
      .def("state", [](const Model& model) { return to_numpy(model.state()); })
      .def("graph_text", &Model::graph_text);
}

}  // namespace kiln::python
