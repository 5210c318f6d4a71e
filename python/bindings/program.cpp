#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "paths.h"

namespace kiln::python {
namespace {

using Arrays = std::vector<DenseArray>;

void bind_descriptions(nb::module_& module) {
  nb::class_<DynamicSize>(module, "DynamicSize")
      .def(nb::init<std::string, int64_t, std::optional<int64_t>>(), nb::arg("name"), nb::arg("min"),
           nb::arg("max").none())
      .def_ro("name", &DynamicSize::name)
      .def_ro("min", &DynamicSize::min)
      .def_ro("max", &DynamicSize::max);
  nb::class_<TensorSpec>(module, "TensorSpec")
      .def("__init__",
           [](TensorSpec* spec, std::string name, std::string_view dtype, std::vector<DynamicSize> shape) {
             new (spec) TensorSpec{std::move(name), dtype_named(dtype), std::move(shape)};
           })
      .def_ro("name", &TensorSpec::name)
      .def_prop_ro("dtype", [](const TensorSpec& spec) { return name_of(spec.dtype); })
      .def_ro("shape", &TensorSpec::shape);
  nb::class_<MethodSpec>(module, "MethodSpec")
      .def(nb::init<std::string, std::vector<TensorSpec>, std::vector<TensorSpec>, std::vector<DynamicSize>,
                    std::vector<int>, std::map<std::string, int>, std::string, int>())
      .def_ro("name", &MethodSpec::name)
      .def_ro("inputs", &MethodSpec::inputs)
      .def_ro("outputs", &MethodSpec::outputs)
      .def_ro("sizes", &MethodSpec::sizes)
      .def_ro("changed_inputs", &MethodSpec::changed_inputs)
      .def_ro("operators", &MethodSpec::operators)
      .def_ro("structure", &MethodSpec::structure)
      .def_ro("gradient_count", &MethodSpec::gradient_count);
  nb::class_<ProfileStep>(module, "ProfileStep")
      .def_ro("module", &ProfileStep::module)
      .def_ro("operators", &ProfileStep::operators)
      .def_ro("kernel", &ProfileStep::kernel)
      .def_ro("shape", &ProfileStep::shape)
      .def_ro("flops", &ProfileStep::flops)
      .def_ro("seconds", &ProfileStep::seconds);
}

uint64_t ask_for_seed() {
  const nb::gil_scoped_acquire held;
  return nb::cast<uint64_t>(nb::module_::import_("torchkiln._seeds").attr("draw")());
}

}  // namespace

void bind_program(nb::module_& module) {
  set_seed_source(ask_for_seed);
  bind_descriptions(module);
  nb::class_<RunOptions>(module, "RunOptions")
      .def(nb::init<int, bool, bool>())
      .def_ro("threads", &RunOptions::threads)
      .def_ro("winograd", &RunOptions::winograd)
      .def_ro("low_memory", &RunOptions::low_memory);
  nb::class_<Program>(module, "Program")
      .def("save", with_path(&Program::save), ReleasesGil())
      .def("to_bytes", bytes_of<Program>)
      .def("run",
           [](const Program& program, std::string_view method, const Arrays& inputs) {
             return to_numpy(without_gil([&] { return program.run(method, borrow(inputs)); }));
           })
      .def("run_reference",
           [](const Program& program, std::string_view method, const Arrays& inputs) {
             return to_numpy(without_gil([&] { return program.run_reference(method, borrow(inputs)); }));
           })
      .def("profile",
           [](const Program& program, std::string_view method, const Arrays& inputs) {
             return without_gil([&] { return program.profile(method, borrow(inputs)); });
           })
      .def("state_dict",
           [](const Program& program) { return to_numpy(without_gil([&] { return program.state_dict(); })); })
      .def("reset_state", &Program::reset_state, ReleasesGil())
      .def("clone", &Program::clone, ReleasesGil())
      .def("manual_seed", &Program::manual_seed, ReleasesGil())
      .def("keep_seed", &Program::keep_seed)
      .def("methods", &Program::methods)
      .def("input_shapes", &Program::input_shapes)
      .def("metadata", &Program::metadata)
      .def("weight_bytes", &Program::weight_bytes)
      .def("threads", &Program::threads)
      .def("options", &Program::options)
      .def("instruction_set", &Program::instruction_set)
      .def("graph_text", &Program::graph_text);
  module.def("instruction_sets", instruction_sets);
  module.def("default_thread_count", default_thread_count);
}

}  // namespace kiln::python
