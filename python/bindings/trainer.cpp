#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "paths.h"

namespace kiln::python {
namespace {

using StateArrays = std::map<OptimizerState::key_type, DenseArray>;

OptimizerState borrow_state(const StateArrays& arrays) {
  OptimizerState state;
  for (const auto& [key, array] : arrays) state[key] = borrow(array);
  return state;
}

void bind_optimizer(nb::module_& module) {
  nb::enum_<OptimizerKind>(module, "OptimizerKind")
      .value("SGD", OptimizerKind::Sgd)
      .value("ADAM", OptimizerKind::Adam)
      .value("EXTERNAL", OptimizerKind::External);
  nb::class_<ParameterGroup>(module, "ParameterGroup")
      .def(nb::init<>())
      .def_rw("parameters", &ParameterGroup::parameters)
      .def_rw("learning_rate", &ParameterGroup::learning_rate)
      .def_rw("weight_decay", &ParameterGroup::weight_decay)
      .def_rw("maximize", &ParameterGroup::maximize)
      .def_rw("momentum", &ParameterGroup::momentum)
      .def_rw("dampening", &ParameterGroup::dampening)
      .def_rw("nesterov", &ParameterGroup::nesterov)
      .def_rw("beta1", &ParameterGroup::beta1)
      .def_rw("beta2", &ParameterGroup::beta2)
      .def_rw("epsilon", &ParameterGroup::epsilon)
      .def_rw("amsgrad", &ParameterGroup::amsgrad)
      .def_rw("decoupled_weight_decay", &ParameterGroup::decoupled_weight_decay);
  nb::class_<Optimizer>(module, "Optimizer")
      .def(nb::init<>())
      .def_rw("kind", &Optimizer::kind)
      .def_rw("groups", &Optimizer::groups, nb::rv_policy::copy)
      .def_rw("max_gradient_norm", &Optimizer::max_gradient_norm)
      .def_rw("accumulation_steps", &Optimizer::accumulation_steps);
  nb::enum_<AddedLoss>(module, "AddedLoss")
      .value("NONE", AddedLoss::None)
      .value("CROSS_ENTROPY", AddedLoss::CrossEntropy)
      .value("CLASSIFY_IF_SCORES", AddedLoss::ClassifyIfScores);
  nb::class_<TrainingOptions>(module, "TrainingOptions")
      .def(nb::init<Optimizer>())
      .def_rw("same_in_both_modes", &TrainingOptions::same_in_both_modes)
      .def_rw("loss", &TrainingOptions::loss)
      .def_rw("precision", &TrainingOptions::precision)
      .def_rw("memory_limit", &TrainingOptions::memory_limit)
      .def_rw("example_shapes", &TrainingOptions::example_shapes)
      .def(
          "set_optimizer_state",
          [](TrainingOptions& options, const StateArrays& arrays) { options.optimizer_state = borrow_state(arrays); },
          nb::keep_alive<1, 2>());
}

void set_optimizer(const Trainer& trainer, const Optimizer& optimizer, const std::map<std::string, bool>& requires_grad,
                   const std::optional<StateArrays>& arrays) {
  const auto state = arrays ? std::optional(borrow_state(*arrays)) : std::nullopt;
  const nb::gil_scoped_release released;
  trainer.set_optimizer(optimizer, requires_grad, state);
}

nb::dict optimizer_state(const Trainer& trainer) {
  nb::dict arrays;
  for (const auto& [key, value] : without_gil([&] { return trainer.optimizer_state(); }))
    arrays[nb::cast(key)] = to_numpy(value);
  return arrays;
}

template <auto kMethod>
auto with_arrays(const Trainer& trainer, const std::vector<DenseArray>& inputs) {
  return to_numpy(without_gil([&] { return (trainer.*kMethod)(borrow(inputs)); }));
}

// Every call that takes the trainer's lock gives up the interpreter first, since an exchange may need both.
void set_exchange(const Trainer& trainer, const std::function<void(nb::handle)>& exchange, int rank,
                  const std::function<void(size_t, nb::handle)>& gradient_ready,
                  const std::function<void(nb::handle)>& sum) {
  Collectives collectives;
  if (gradient_ready) {
    collectives.gradient_ready = [gradient_ready](size_t index, const Tensor& gradient) {
      const nb::gil_scoped_acquire acquired;
      gradient_ready(index, to_numpy(gradient));
    };
  }
  if (sum) {
    collectives.sum = [sum](const Tensor& values) {
      const nb::gil_scoped_acquire acquired;
      sum(to_numpy(values));
    };
  }
  const nb::gil_scoped_release released;
  trainer.set_exchange(
      [exchange](const std::vector<Tensor>& gradients) {
        const nb::gil_scoped_acquire acquired;
        exchange(to_numpy(gradients));
      },
      rank, std::move(collectives));
}

nb::dict take_gradients(const Trainer& trainer) {
  nb::dict pairs;
  for (const auto& [name, pair] : without_gil([&] { return trainer.take_gradients(); }))
    pairs[nb::cast(name)] = nb::make_tuple(to_numpy(pair.first), to_numpy(pair.second));
  return pairs;
}

template <auto kMethod>
void with_named_arrays(const Trainer& trainer, const std::map<std::string, DenseArray>& arrays) {
  std::map<std::string, Tensor> values;
  for (const auto& [name, array] : arrays) values[name] = borrow(array);
  const nb::gil_scoped_release released;
  (trainer.*kMethod)(values);
}

}  // namespace

void bind_trainer(nb::module_& module) {
  bind_optimizer(module);
  nb::class_<Trainer>(module, "Trainer")
      .def("save", with_path(&Trainer::save), ReleasesGil())
      .def("step", with_arrays<&Trainer::step>)
      .def("gradients", with_arrays<&Trainer::gradients>)
      .def("memory_needed",
           [](const Trainer& trainer, const std::vector<DenseArray>& arrays) {
             const std::vector<Tensor> inputs = borrow(arrays);
             return without_gil([&] { return trainer.memory_needed(inputs); });
           })
      .def("evaluate", with_arrays<&Trainer::evaluate>)
      .def("predict", with_arrays<&Trainer::predict>)
      .def("profile",
           [](const Trainer& trainer, const std::vector<DenseArray>& inputs) {
             return without_gil([&] { return trainer.profile(borrow(inputs)); });
           })
      .def("optimizer", &Trainer::optimizer, ReleasesGil())
      .def("set_optimizer", set_optimizer, nb::arg("optimizer"),
           nb::arg("requires_grad") = std::map<std::string, bool>(), nb::arg("state") = nb::none())
      .def("optimizer_state", optimizer_state)
      .def("requires_grad", &Trainer::requires_grad, ReleasesGil())
      .def("to_bytes", bytes_of<Trainer>)
      .def("set_exchange", set_exchange, nb::arg("exchange"), nb::arg("rank"), nb::arg("gradient_ready") = nb::none(),
           nb::arg("sum") = nb::none())
      .def("attach_external_optimizer", &Trainer::attach_external_optimizer, ReleasesGil())
      .def("take_gradients", take_gradients)
      .def("set_weights", with_named_arrays<&Trainer::set_weights>)
      .def("options", &Trainer::options)
      .def(
          "state_dict",
          [](const Trainer& trainer, bool with_frozen) {
            return to_numpy(without_gil([&] { return trainer.state_dict(with_frozen); }));
          },
          nb::arg("with_frozen") = true)
      .def("load_state_dict", with_named_arrays<&Trainer::load_state_dict>)
      .def("to_program", &Trainer::to_program, ReleasesGil())
      .def("methods", &Trainer::methods, ReleasesGil())
      .def("metadata", &Trainer::metadata, ReleasesGil())
      .def("set_metadata", &Trainer::set_metadata, ReleasesGil())
      .def("steps_taken", &Trainer::steps_taken, ReleasesGil())
      .def("threads", &Trainer::threads, ReleasesGil());
  module.def("load", with_path(load), ReleasesGil());
  module.def("compile_training", compile_training, ReleasesGil());
  module.def("compile_training_file", with_path(compile_training_file), ReleasesGil());
}

}  // namespace kiln::python
