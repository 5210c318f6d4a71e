#include "kiln/trainer.h"

#include <algorithm>
#include <utility>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/update.h"
#include "core/collectives.h"
#include "core/elements.h"
#include "core/interrupt.h"
#include "formats/kiln_file.h"
#include "ir/verifier.h"

namespace kiln {
namespace {

using detail::TrainerParts;
using detail::Training;
using Times = std::vector<engine::StepTime>;

// A trainer draws its seed once, since a checkpoint must go on as the trainer itself does.
std::unique_lock<std::mutex> lock_with_seed(TrainerParts& parts) {
  parts.seed.settle(parts.mutex, [&](int64_t seed) {
    const engine::Engine& engine = *parts.training.engine;
    if (engine.outline().state.contains(kRandomState))
      parts.training.state[engine.slot(kRandomState).index] = detail::random_state(seed);
    parts.seed.disarm();
  });
  return std::unique_lock(parts.mutex);
}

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

std::vector<Tensor> run_with_others(const TrainerParts& parts, std::string_view method, std::span<const Tensor> inputs,
                                    Times* times = nullptr, CollectiveScope::StateWritten written = {}) {
  const CollectiveScope scope(parts.collectives.sum, std::move(written));
  return run(parts.training, method, inputs, times);
}

const std::map<std::string, NodeId>& writes_of_step(const engine::Engine& engine) {
  return engine.outline().methods[engine.method_index("step")].graph.state_writes;
}

bool is_gradient_sum(const std::string& name) { return name.starts_with(optimizer_state_name("gradient", "")); }

void clear(const Tensor& value) { std::fill_n(value.bytes(), value.byte_size(), std::byte{0}); }

// Hands the gradient sums to the exchange. They go in the graph's order, since a plan's may differ between machines.
class GradientQueue {
 public:
  explicit GradientQueue(const TrainerParts& parts) : parts_(parts), is_written_(parts.training.state.size()) {
    std::multimap<NodeId, int> by_node;
    for (const auto& [name, id] : writes_of_step(*parts.training.engine)) {
      if (is_gradient_sum(name)) by_node.emplace(id, parts.training.engine->slot(name).index);
    }
    for (const auto& [id, slot] : by_node) slots_.push_back(slot);
  }

  void note_written(int slot) {
    is_written_[slot] = true;
    for (; parts_.collectives.gradient_ready && sent_ < slots_.size() && is_written_[slots_[sent_]]; ++sent_)
      parts_.collectives.gradient_ready(sent_, parts_.training.state[slots_[sent_]]);
  }

  void exchange() {
    std::vector<Tensor> sums;
    for (const int slot : slots_) {
      note_written(slot);
      sums.push_back(parts_.training.state[slot]);
    }
    if (parts_.exchange) parts_.exchange(sums);
  }

 private:
  const TrainerParts& parts_;
  std::vector<int> slots_;
  std::vector<bool> is_written_;
  size_t sent_ = 0;
};

void apply_accumulated(TrainerParts& parts, GradientQueue& gradients, Times* times) {
  const Uninterruptible whole;  // the last batch is already in the sums
  const Optimizer& optimizer = parts.training.checkpoint.optimizer;
  gradients.exchange();
  parts.has_gradients = optimizer.kind == OptimizerKind::External;
  if (parts.has_gradients) return;
  const Tensor scale = tensor_of<double>(DType::Float64, {}, {1.0 / static_cast<double>(optimizer.accumulation_steps)});
  run(parts.training, "update", std::vector{scale, optimizer_settings(optimizer)}, times);
}

// The update can still fail once the batch is in the sums, so what the batch changes is kept until then.
std::vector<Tensor> step_and_update(TrainerParts& parts, std::span<const Tensor> inputs, Times* times) {
  Training& training = parts.training;
  const engine::Engine& engine = *training.engine;
  std::map<int, Tensor> before;
  for (const auto& [name, id] : writes_of_step(engine)) {
    const int slot = engine.slot(name).index;
    const bool is_zero = training.checkpoint.accumulated == 0 && is_optimizer_state(name);
    before[slot] = is_zero ? Tensor() : training.state[slot].clone();
  }
  try {
    GradientQueue gradients(parts);
    std::vector<Tensor> results =
        run_with_others(parts, "step", inputs, times, [&](int slot) { gradients.note_written(slot); });
    apply_accumulated(parts, gradients, times);
    return results;
  } catch (...) {
    for (auto& [slot, old] : before) {
      Tensor& value = training.state[slot];
      old.defined() ? std::swap(value, old) : clear(value);
    }
    throw;
  }
}

std::vector<Tensor> run_step(TrainerParts& parts, std::span<const Tensor> inputs, Times* times) {
  Training& training = parts.training;
  detail::Checkpoint& checkpoint = training.checkpoint;
  require<InputError>(checkpoint.optimizer.kind != OptimizerKind::External || parts.has_external_optimizer,
                      "This checkpoint's optimiser took its own steps in PyTorch, and is not in the file. To train on, "
                      "load its state_dict() into the model, and pass that and the optimiser to compile_training.");
  require<InputError>(!parts.has_gradients, "The last step's gradients still wait for take_gradients().");
  if (!training.accumulates) {
    // So that a refusal lists the caller's inputs alone.
    bind_symbols(*std::ranges::find(checkpoint.module.methods, "step", &Method::name), inputs);
    std::vector<Tensor> all(inputs.begin(), inputs.end());
    all.push_back(optimizer_settings(checkpoint.optimizer));
    return run(training, "step", all, times);
  }
  const bool updates = checkpoint.accumulated + 1 == checkpoint.optimizer.accumulation_steps;
  std::vector<Tensor> results =
      updates ? step_and_update(parts, inputs, times) : run_with_others(parts, "step", inputs, times);
  checkpoint.accumulated = (checkpoint.accumulated + 1) % checkpoint.optimizer.accumulation_steps;
  return results;
}

std::vector<Tensor> take_step(TrainerParts& parts, std::span<const Tensor> inputs, Times* times) {
  std::vector<Tensor> results = run_step(parts, inputs, times);
  if (std::optional<int64_t>& steps = parts.training.checkpoint.steps) ++*steps;
  return results;
}

// The old training stays until the new one exists, so a refusal changes nothing.
void restart(TrainerParts& parts, detail::Checkpoint checkpoint, bool exchanges_gradients) {
  parts.training = start_training(std::move(checkpoint), exchanges_gradients, parts.options);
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
  const auto lock = lock_with_seed(*parts_);
  save_kiln_file(detail::to_module(parts_->training.snapshot(true)), path);
}

std::string Trainer::to_bytes() const {
  const auto lock = lock_with_seed(*parts_);
  return kiln_file_bytes(detail::to_module(parts_->training.snapshot(true)));
}

std::vector<Tensor> Trainer::step(std::span<const Tensor> inputs) const {
  const auto lock = lock_with_seed(*parts_);
  return take_step(*parts_, inputs, nullptr);
}

std::vector<ProfileStep> Trainer::profile(std::span<const Tensor> inputs) const {
  const auto lock = lock_with_seed(*parts_);
  Times times;
  take_step(*parts_, inputs, &times);
  return detail::describe(times);
}

int64_t Trainer::memory_needed(std::span<const Tensor> inputs) const {
  const std::scoped_lock lock(parts_->mutex);
  const Training& training = parts_->training;
  const Method& step = *std::ranges::find(training.checkpoint.module.methods, "step", &Method::name);
  return training.engine->bytes_needed(training.engine->method_index("step"), bind_symbols(step, inputs));
}

std::map<std::string, Tensor> Trainer::gradients(std::span<const Tensor> inputs) const {
  const auto lock = lock_with_seed(*parts_);
  const engine::Engine& engine = *parts_->training.engine;
  const std::vector<Tensor> values = run(parts_->training, "gradients", inputs);
  const std::vector<std::string>& names = engine.outline().methods[engine.method_index("gradients")].output_names;
  std::map<std::string, Tensor> named;
  for (size_t i = 0; i < names.size(); ++i) named[names[i]] = values[i];
  return named;
}

std::vector<Tensor> Trainer::evaluate(std::span<const Tensor> inputs) const {
  const auto lock = lock_with_seed(*parts_);
  return run_in_evaluation_mode(parts_->training, "evaluate", inputs);
}

std::vector<Tensor> Trainer::predict(std::span<const Tensor> inputs) const {
  const auto lock = lock_with_seed(*parts_);
  return run_in_evaluation_mode(parts_->training, "predict", inputs);
}

std::optional<int64_t> Trainer::steps_taken() const {
  const std::scoped_lock lock(parts_->mutex);
  return parts_->training.checkpoint.steps;
}

Optimizer Trainer::optimizer() const {
  const std::scoped_lock lock(parts_->mutex);
  return parts_->training.checkpoint.optimizer;
}

void Trainer::set_optimizer(const Optimizer& optimizer, const std::map<std::string, bool>& requires_grad,
                            const std::optional<OptimizerState>& state) const {
  const std::scoped_lock lock(parts_->mutex);
  detail::validate(optimizer);
  detail::Checkpoint& present = parts_->training.checkpoint;
  if (have_same_graph(present.optimizer, optimizer) && requires_grad.empty() && !state) {
    present.optimizer = optimizer;
    return;
  }
  require<InputError>(present.accumulated == 0 || optimizer.accumulation_steps == present.optimizer.accumulation_steps,
                      "accumulation_steps can change only just after an update.");
  detail::Checkpoint checkpoint = parts_->training.snapshot(true);
  State& values = checkpoint.module.state;
  if (state || optimizer.kind != present.optimizer.kind)
    detail::set_optimizer_state(values, state.value_or(OptimizerState()));
  for (const auto& [key, is_trained] : requires_grad) {
    StateEntry& entry = values.at(detail::name_in(values, key));
    require<InputError>(entry.is_parameter, "'{}' is not a parameter.", key);
    require<InputError>(!is_trained || !detail::is_held_narrow(entry),
                        "'{}' is held narrow, so it cannot be unfrozen. Compile the model again.", key);
    require<InputError>(is_trained || !entry.requires_grad || present.accumulated == 0,
                        "'{}' has a gradient that waits for an update, so it can be frozen only just after one.", key);
    entry.requires_grad = is_trained;
  }
  checkpoint.optimizer = optimizer;
  restart(*parts_, std::move(checkpoint), parts_->exchange != nullptr);
}

OptimizerState Trainer::optimizer_state() const {
  const std::scoped_lock lock(parts_->mutex);
  const State state = parts_->training.snapshot(true, false).module.state;
  OptimizerState values;
  for (const auto& [name, entry] : state) {
    const auto [role, parameter] = role_and_parameter(name);
    if (!is_optimizer_state(name) || role == "gradient" || steps_of(state, parameter) == 0) continue;
    const bool is_shared = parts_->training.checkpoint.module.state.contains(name);
    values[{parameter, role}] = is_shared ? entry.value.clone() : entry.value;
  }
  return values;
}

std::map<std::string, bool> Trainer::requires_grad() const {
  const std::scoped_lock lock(parts_->mutex);
  std::map<std::string, bool> flags;
  for (const Module* module :
       {&std::as_const(parts_->training.checkpoint.module), &parts_->training.engine->outline()}) {
    for (const auto& [name, entry] : module->state) {
      if (entry.is_parameter) flags[name] = entry.requires_grad;
    }
  }
  return flags;
}

void Trainer::set_exchange(GradientExchange exchange, int rank, Collectives collectives) const {
  const auto lock = lock_with_seed(*parts_);
  const Training& training = parts_->training;
  if (!training.accumulates) restart(*parts_, training.snapshot(true), true);
  parts_->exchange = std::move(exchange);
  parts_->collectives = std::move(collectives);
  if (training.engine->outline().state.contains(kRandomState)) {
    *training.state[training.engine->slot(kRandomState).index].data<uint64_t>() += rank;
  }
}

void Trainer::attach_external_optimizer() const {
  const std::scoped_lock lock(parts_->mutex);
  parts_->has_external_optimizer = true;
}

std::map<std::string, std::pair<Tensor, Tensor>> Trainer::take_gradients() const {
  const std::scoped_lock lock(parts_->mutex);
  const Training& training = parts_->training;
  const engine::Engine& engine = *training.engine;
  const int64_t steps = training.checkpoint.optimizer.accumulation_steps;
  std::map<std::string, std::pair<Tensor, Tensor>> pending;
  if (!std::exchange(parts_->has_gradients, false)) return pending;
  for (const auto& [name, id] : writes_of_step(engine)) {
    if (!is_gradient_sum(name)) continue;
    const std::string parameter = role_and_parameter(name).second;
    Tensor gradient = engine.release(name, training.state);
    clear(training.state[engine.slot(name).index]);
    if (steps > 1) {
      std::vector<double> means = elements_of<double>(gradient);
      for (double& each : means) each /= static_cast<double>(steps);
      gradient = tensor_of(gradient.dtype(), gradient.shape(), means);
    }
    pending[parameter] = {engine.release(parameter, training.state), gradient};
    for (const std::string& key : engine.outline().state.at(parameter).keys) pending[key] = pending[parameter];
  }
  return pending;
}

void Trainer::set_weights(const std::map<std::string, Tensor>& weights) const {
  const std::scoped_lock lock(parts_->mutex);
  const engine::Engine& engine = *parts_->training.engine;
  engine::StateValues state = parts_->training.state;
  for (const auto& [key, value] : weights) {
    const std::string name = detail::name_in(engine.outline().state, key);
    state[engine.slot(name).index] = engine.adopt(name, value);
  }
  parts_->training.state = std::move(state);
}

std::map<std::string, Tensor> Trainer::state_dict(bool with_frozen) const {
  const std::scoped_lock lock(parts_->mutex);
  std::map<std::string, Tensor> values;
  for (const auto& [name, entry] : parts_->training.snapshot(false, with_frozen).module.state) {
    const bool is_engines_constant = parts_->training.checkpoint.module.state.contains(name);
    if ((is_engines_constant && !with_frozen) || detail::is_held_narrow(entry)) continue;
    const Tensor value = is_engines_constant && !entry.keys.empty() ? entry.value.clone() : entry.value;
    for (const std::string& key : entry.keys) values[key] = value;
  }
  return values;
}

void Trainer::load_state_dict(const std::map<std::string, Tensor>& values) const {
  const std::scoped_lock lock(parts_->mutex);
  detail::Checkpoint checkpoint = parts_->training.snapshot(true);
  std::map<std::string, StateEntry*> places;
  for (auto& [name, entry] : checkpoint.module.state) {
    for (const std::string& key : entry.keys) places[key] = &entry;
  }
  for (const auto& [key, value] : values) {
    require<InputError>(places.contains(key), "The model has no parameter or buffer '{}'.", key);
    require<InputError>(!detail::is_held_narrow(*places.at(key)),
                        "'{}' is frozen and held narrow, so it cannot be replaced. Leave it out.", key);
    Tensor& place = places.at(key)->value;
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
  for (const Method& method : parts_->training.checkpoint.module.methods) {
    if (detail::is_trainers_own(method)) specs.push_back(detail::describe(method));
  }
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
  return parts_->training.engine->backend().threads();
}

}  // namespace kiln
