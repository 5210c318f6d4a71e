#include "kiln/trainer.h"

#include <algorithm>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/update.h"
#include "core/elements.h"
#include "core/interrupt.h"
#include "formats/kiln_file.h"
#include "ir/verifier.h"

namespace kiln {
namespace {

using detail::TrainerParts;
using detail::Training;
using Times = std::vector<engine::StepTime>;

std::vector<Tensor> run(const Training& training, std::string_view method, std::span<const Tensor> inputs,
                        Times* times = nullptr) {
  return training.engine->run(training.engine->method_index(method), inputs, training.state, times);
}

std::vector<Tensor> run_in_evaluation_mode(const Training& training, std::string_view method,
                                           std::span<const Tensor> inputs) {
  require<InputError>(std::ranges::count(training.checkpoint.module.methods, method, &Method::name) > 0,
                      "This trainer has no graph for evaluation mode, so it has no {}().", method);
  return run(training, method, inputs);
}

void apply_accumulated(TrainerParts& parts, Times* times) {
  const Uninterruptible whole;  // the last batch is already in the sums
  Training& training = parts.training;
  const Optimizer& optimizer = training.checkpoint.optimizer;
  if (parts.exchange) {
    std::vector<Tensor> sums;
    for (const auto& [name, entry] : training.engine->module().state) {
      if (name.starts_with(optimizer_state_name("gradient", "")))
        sums.push_back(training.state[training.engine->slot(name).index]);
    }
    parts.exchange(sums);
  }
  const Tensor scale = tensor_of<double>(DType::Float64, {}, {1.0 / static_cast<double>(optimizer.accumulation_steps)});
  run(training, "update", std::vector{scale, optimizer_settings(optimizer)}, times);
}

std::vector<Tensor> take_step(TrainerParts& parts, std::span<const Tensor> inputs, Times* times) {
  Training& training = parts.training;
  detail::Checkpoint& checkpoint = training.checkpoint;
  if (!training.accumulates) {
    // So that a refusal lists the caller's inputs alone.
    bind_symbols(*std::ranges::find(checkpoint.module.methods, "step", &Method::name), inputs);
    std::vector<Tensor> all(inputs.begin(), inputs.end());
    all.push_back(optimizer_settings(checkpoint.optimizer));
    return run(training, "step", all, times);
  }
  std::vector<Tensor> results = run(training, "step", inputs, times);
  if (checkpoint.accumulated + 1 == checkpoint.optimizer.accumulation_steps) apply_accumulated(parts, times);
  checkpoint.accumulated = (checkpoint.accumulated + 1) % checkpoint.optimizer.accumulation_steps;
  return results;
}

// The old training stays until the new one exists, so a refusal changes nothing.
void restart(TrainerParts& parts, detail::Checkpoint checkpoint, bool exchanges_gradients) {
  parts.training = start_training(std::move(checkpoint), exchanges_gradients, parts.training.engine->settings());
}

}  // namespace

Trainer Trainer::load(const std::string& path, const RunOptions& options) {
  return detail::make_trainer(detail::to_checkpoint(load_kiln_file(path), path), options);
}

std::variant<Program, Trainer> load(const std::string& path, const RunOptions& options) {
  Module module = load_kiln_file(path);
  if (!detail::is_checkpoint(module)) return detail::make_program(std::move(module), options);
  return detail::make_trainer(detail::to_checkpoint(std::move(module), path), options);
}

void Trainer::save(const std::string& path) const {
  const std::scoped_lock lock(parts_->mutex);
  save_kiln_file(detail::to_module(parts_->training.snapshot(true)), path);
}

std::vector<Tensor> Trainer::step(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  return take_step(*parts_, inputs, nullptr);
}

std::vector<ProfileStep> Trainer::profile(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  Times times;
  take_step(*parts_, inputs, &times);
  return detail::describe(times);
}

std::map<std::string, Tensor> Trainer::gradients(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  const engine::Engine& engine = *parts_->training.engine;
  const std::vector<Tensor> values = run(parts_->training, "gradients", inputs);
  const std::vector<std::string>& names = engine.module().methods[engine.method_index("gradients")].output_names;
  std::map<std::string, Tensor> named;
  for (size_t i = 0; i < names.size(); ++i) named[names[i]] = values[i];
  return named;
}

std::vector<Tensor> Trainer::evaluate(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  return run_in_evaluation_mode(parts_->training, "evaluate", inputs);
}

std::vector<Tensor> Trainer::predict(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  return run_in_evaluation_mode(parts_->training, "predict", inputs);
}

Optimizer Trainer::optimizer() const {
  const std::scoped_lock lock(parts_->mutex);
  return parts_->training.checkpoint.optimizer;
}

void Trainer::set_optimizer(const Optimizer& optimizer) const {
  const std::scoped_lock lock(parts_->mutex);
  detail::validate(optimizer);
  detail::Checkpoint& present = parts_->training.checkpoint;
  if (have_same_graph(present.optimizer, optimizer)) {
    present.optimizer = optimizer;
    return;
  }
  require<InputError>(present.accumulated == 0 || optimizer.accumulation_steps == present.optimizer.accumulation_steps,
                      "accumulation_steps can change only just after an update.");
  detail::Checkpoint checkpoint = parts_->training.snapshot(optimizer.kind == present.optimizer.kind);
  checkpoint.optimizer = optimizer;
  restart(*parts_, std::move(checkpoint), parts_->exchange != nullptr);
}

void Trainer::set_exchange(GradientExchange exchange, int rank) const {
  const std::scoped_lock lock(parts_->mutex);
  const Training& training = parts_->training;
  if (!training.accumulates) restart(*parts_, training.snapshot(true), true);
  parts_->exchange = std::move(exchange);
  if (training.engine->module().state.contains(kRandomState)) {
    *training.state[training.engine->slot(kRandomState).index].data<uint64_t>() += rank;
  }
}

std::map<std::string, Tensor> Trainer::state_dict() const {
  const std::scoped_lock lock(parts_->mutex);
  std::map<std::string, Tensor> values;
  for (const auto& [name, entry] : parts_->training.snapshot(false).module.state) {
    const bool is_engines_constant = parts_->training.checkpoint.module.state.contains(name);
    const Tensor value = is_engines_constant && !entry.keys.empty() ? entry.value.clone() : entry.value;
    for (const std::string& key : entry.keys) values[key] = value;
  }
  return values;
}

void Trainer::load_state_dict(const std::map<std::string, Tensor>& values) const {
  const std::scoped_lock lock(parts_->mutex);
  detail::Checkpoint checkpoint = parts_->training.snapshot(true);
  std::map<std::string, Tensor*> places;
  for (auto& [name, entry] : checkpoint.module.state) {
    for (const std::string& key : entry.keys) places[key] = &entry.value;
  }
  for (const auto& [key, value] : values) {
    require<InputError>(places.contains(key), "The model has no parameter or buffer '{}'.", key);
    Tensor& place = *places.at(key);
    require<InputError>(value.dtype() == place.dtype() && value.shape() == place.shape(),
                        "'{}' is {}{}, but the model's is {}{}.", key, value.dtype(), value.shape(), place.dtype(),
                        place.shape());
    place = value.clone();
  }
  restart(*parts_, std::move(checkpoint), parts_->exchange != nullptr);
}

Program Trainer::to_program() const {
  const std::scoped_lock lock(parts_->mutex);
  return detail::finish_for_inference(detail::prediction_module(parts_->training.snapshot(false).module),
                                      parts_->options);
}

std::vector<MethodSpec> Trainer::methods() const {
  const std::scoped_lock lock(parts_->mutex);
  std::vector<MethodSpec> specs;
  for (const Method& method : parts_->training.checkpoint.module.methods) specs.push_back(detail::describe(method));
  return specs;
}

std::map<std::string, std::string> Trainer::metadata() const {
  const std::scoped_lock lock(parts_->mutex);
  return parts_->training.checkpoint.module.metadata;
}

void Trainer::set_metadata(const std::string& key, const std::string& value) const {
  const std::scoped_lock lock(parts_->mutex);
  detail::check_metadata_key(key);
  parts_->training.checkpoint.module.metadata[key] = value;
}

RunOptions Trainer::options() const { return parts_->options; }

int Trainer::threads() const {
  const std::scoped_lock lock(parts_->mutex);
  return parts_->training.engine->settings().machine.threads();
}

}  // namespace kiln
