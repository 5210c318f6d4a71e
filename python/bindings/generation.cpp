#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "kiln/generate.h"

namespace kiln::python {
namespace {

Generation generate_from(const Program& program, const DenseArray& input, const std::optional<DenseArray>& mask,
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
  return without_gil([&] { return generate(program, request); });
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
