#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "kiln/generate.h"

namespace kiln::python {
namespace {

// `file` is a Python `ExternalProgram`, which the caller keeps alive.
ExternalProgram external_program(nb::handle file) {
  ExternalProgram program{nb::cast<std::vector<MethodSpec>>(file.attr("methods")),
                          nb::cast<std::map<std::string, std::string>>(file.attr("metadata"))};
  program.run = [file](const std::string& method, std::span<const Tensor> inputs) {
    const nb::gil_scoped_acquire held;
    nb::list arrays;
    for (const Tensor& input : inputs) arrays.append(to_numpy(input.clone()));
    std::vector<Tensor> results;
    for (const auto& result : nb::cast<std::vector<DenseArray>>(file.attr("run")(method, arrays)))
      results.push_back(borrow(result).clone());
    return results;
  };
  program.state_version = [file] {
    const nb::gil_scoped_acquire held;
    return nb::cast<uint64_t>(file.attr("call_count"));
  };
  if (nb::cast<bool>(file.attr("has_state"))) {
    program.reset_state = [file] {
      const nb::gil_scoped_acquire held;
      file.attr("reset_state")();
    };
  }
  return program;
}

Generation generate_from(nb::handle model, const DenseArray& input, const std::optional<DenseArray>& mask,
                         const std::optional<DenseArray>& decoder_input, const std::string& options,
                         const std::optional<nb::callable>& callback) {
  GenerationRequest request{borrow(input), mask ? borrow(*mask) : Tensor(),
                            decoder_input ? borrow(*decoder_input) : Tensor(), options};
  if (callback) {
    request.callback = [&](int64_t row, int64_t token) {
      const nb::gil_scoped_acquire held;
      return static_cast<bool>(nb::bool_((*callback)(row, token)));
    };
  }
  const auto run = [&](const auto& program) { return without_gil([&] { return generate(program, request); }); };
  return nb::isinstance<Program>(model) ? run(nb::cast<const Program&>(model)) : run(external_program(model));
}

}  // namespace

void bind_generation(nb::module_& module) {
  nb::class_<SpeechSegment>(module, "SpeechSegment")
      .def_ro("start", &SpeechSegment::start)
      .def_ro("end", &SpeechSegment::end)
      .def_ro("tokens", &SpeechSegment::tokens);
  nb::class_<Generation>(module, "Generation")
      .def_prop_ro("sequences", [](const Generation& generation) { return to_numpy(generation.sequences); })
      .def_ro("new_tokens", &Generation::new_tokens)
      .def_ro("segments", &Generation::segments);
  module.def("generate", generate_from, nb::arg("program"), nb::arg("input"), nb::arg("attention_mask").none(),
             nb::arg("decoder_input_ids").none(), nb::arg("options"), nb::arg("callback").none());
}

}  // namespace kiln::python
