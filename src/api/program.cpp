#include "kiln/program.h"

#include "api/checkpoint.h"
#include "api/program_parts.h"
#include "api/turn.h"
#include "engine/cpu/backend.h"
#include "formats/kiln_file.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/quantize.h"
#include "reference/interpreter.h"

namespace kiln {

std::unique_ptr<const engine::Engine> detail::make_engine(Module module, const RunOptions& options) {
  const ThreadPool pool(options.threads == 0 ? default_thread_count() : options.threads);
  const Precision precision = precision_of(module);
  const engine::cpu::Settings settings{{&kernels::default_instruction_set(), pool},
                                       options.winograd,
                                       options.low_memory,
                                       precision == Precision::BFloat16 ? Format::BFloat16 : Format::Float32,
                                       precision == Precision::Float32 ? 3 : 2};
  return std::make_unique<const engine::Engine>(std::move(module), engine::cpu::make_backend(settings));
}

Program detail::make_program(Module module, const RunOptions& options) {
  auto parts = std::make_shared<ProgramParts>();
  parts->options = options;
  parts->initial_state = engine::compacted(module.state);
  parts->engine = make_engine(std::move(module), options);
  parts->state = parts->engine->adopt(parts->initial_state);
  parts->seed.arm(parts->initial_state);
  return Program(parts);
}

Program detail::finish_for_inference(Module module, const RunOptions& options, const StageObserver& observer) {
  module = freeze(std::move(module));
  optimize(module, observer);
  if (precision_of(module) == Precision::BFloat16) quantize(module, Format::BFloat16);
  return make_program(std::move(module), options);
}

void detail::check_metadata_key(const std::string& key) {
  require<InputError>(!key.starts_with("kiln:"),
                      "The metadata key '{}' is refused: those that start with 'kiln:' are Kiln's own.", key);
}

namespace {

// Without state there is nothing to take turns over.
std::unique_lock<std::mutex> take_turn(detail::ProgramParts& parts) {
  return parts.initial_state.empty() ? std::unique_lock<std::mutex>() : std::unique_lock(parts.state_mutex);
}

void store_seed(detail::ProgramParts& parts, int64_t seed) {
  parts.state[parts.engine->slot(kRandomState).index] = detail::random_state(seed);
}

std::unique_lock<std::mutex> begin_call(detail::ProgramParts& parts) {
  parts.seed.settle(parts.state_mutex, [&](int64_t seed) { store_seed(parts, seed); });
  return take_turn(parts);
}

// For a call that has its turn.
size_t index_to_run(detail::ProgramParts& parts, std::string_view method) {
  const size_t index = parts.engine->method_index(method);
  if (!parts.engine->outline().methods[index].graph.state_writes.empty()) ++parts.state_version;
  return index;
}

State present_state(detail::ProgramParts& parts) {
  const auto turn = take_turn(parts);
  return parts.engine->release(parts.state);
}

}  // namespace

detail::Turn::Turn(const Program& program) : parts_(ProgramParts::of(program)), lock_(begin_call(parts_)) {}

std::vector<Tensor> detail::Turn::run(std::string_view method, std::span<const Tensor> inputs) const {
  return parts_.engine->run(index_to_run(parts_, method), inputs, parts_.state);
}

uint64_t detail::Turn::state_version() const { return parts_.state_version; }

std::unique_lock<std::recursive_mutex> detail::lock_for_generation(const Program& program) {
  return std::unique_lock(ProgramParts::of(program).generation_mutex);
}

bool detail::has_state(const Program& program) {
  const State& state = ProgramParts::of(program).initial_state;
  return state.size() > state.count(kRandomState);
}

Program Program::load(const std::string& path, const RunOptions& options) {
  Module module = load_kiln_file(path);
  require<FileError>(!detail::is_checkpoint(module),
                     "'{}' is a checkpoint. Load it as a trainer, and use its to_program().", path);
  return detail::make_program(std::move(module), options);
}

Module detail::module_of(const Program& program) {
  ProgramParts& parts = ProgramParts::of(program);
  Module module = parts.engine->module();
  module.state = present_state(parts);
  return module;
}

void Program::save(const std::string& path) const { save_kiln_file(detail::module_of(*this), path); }

std::string Program::to_bytes() const { return kiln_file_bytes(detail::module_of(*this)); }

std::vector<Tensor> Program::run(std::string_view method, std::span<const Tensor> inputs) const {
  return detail::Turn(*this).run(method, inputs);
}

std::vector<ProfileStep> Program::profile(std::string_view method, std::span<const Tensor> inputs) const {
  const auto turn = begin_call(*parts_);
  std::vector<engine::StepTime> times;
  parts_->engine->run(index_to_run(*parts_, method), inputs, parts_->state, &times);
  return detail::describe(times);
}

std::vector<Tensor> Program::run_reference(std::string_view method, std::span<const Tensor> inputs) const {
  const auto turn = begin_call(*parts_);
  const engine::Engine& engine = *parts_->engine;
  const Module module = engine.module();
  const Method& found = module.methods[index_to_run(*parts_, method)];
  std::map<std::string, Tensor> state;
  for (const auto& [name, entry] : engine.release(parts_->state)) state[name] = entry.value;
  std::vector<Tensor> results = reference::run(found.graph, bind_symbols(found, inputs), inputs, state);
  for (const auto& [name, value] : state) parts_->state[engine.slot(name).index] = engine.adopt(name, value);
  return results;
}

std::map<std::string, Tensor> Program::state_dict() const {
  std::map<std::string, Tensor> values;
  for (const auto& [name, entry] : present_state(*parts_)) {
    if (name != kRandomState) values[name] = entry.value;
    for (const std::string& key : entry.keys) values[key] = entry.value;
  }
  return values;
}

void Program::reset_state() const {
  const auto turn = take_turn(*parts_);
  parts_->state = parts_->engine->adopt(parts_->initial_state);
  if (turn) ++parts_->state_version;
  parts_->seed.draw_again();
}

Program Program::clone() const {
  auto parts = std::make_shared<detail::ProgramParts>();
  parts->engine = parts_->engine;
  parts->options = parts_->options;
  const auto turn = take_turn(*parts_);
  parts->initial_state = parts_->initial_state;
  parts->seed.arm_like(parts_->seed);
  parts->state = parts->engine->copy_of(parts_->state);
  return Program(parts);
}

void Program::manual_seed(int64_t seed) const {
  require<InputError>(seed >= 0, "The seed is {}, but must be from 0 up.", seed);
  const auto turn = take_turn(*parts_);
  if (!parts_->initial_state.contains(kRandomState)) return;
  parts_->initial_state.at(kRandomState).value = detail::random_state(seed);
  store_seed(*parts_, seed);
  keep_seed();
}

void Program::keep_seed() const { parts_->seed.disarm(); }

std::vector<MethodSpec> Program::methods() const {
  std::vector<MethodSpec> specs;
  for (const Method& method : parts_->engine->outline().methods) specs.push_back(detail::describe(method));
  return specs;
}

std::optional<std::vector<Sizes>> Program::input_shapes(std::string_view method, const Sizes& given) const {
  const Graph& graph = parts_->engine->outline().methods[parts_->engine->method_index(method)].graph;
  const auto count = std::ranges::count(graph.symbols, false, &Symbol::from_data);
  require<InputError>(std::ssize(given) == count, "{}() has {} sizes, but got {}.", method, count, given.size());
  Sizes sizes = given;
  while (sizes.size() < graph.symbols.size()) sizes.push_back(graph.symbols[sizes.size()].min);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < graph.symbols[i].min || sizes[i] > graph.symbols[i].max) return std::nullopt;
  }
  try {
    if (std::ranges::any_of(graph.guards, [&](const Dim& guard) { return guard.evaluate(sizes) == 0; }))
      return std::nullopt;
    verify_sizes(graph, sizes);
  } catch (const Error&) {
    return std::nullopt;
  }
  std::vector<Sizes> shapes;
  for (NodeId id : graph.inputs()) shapes.push_back(evaluate(graph[id].type.shape, sizes));
  return shapes;
}

const std::map<std::string, std::string>& Program::metadata() const { return parts_->engine->outline().metadata; }

int64_t Program::weight_bytes() const { return parts_->engine->constant_bytes(); }

int Program::threads() const { return parts_->engine->backend().threads(); }

RunOptions Program::options() const { return parts_->options; }

std::string Program::instruction_set() const { return parts_->engine->backend().name(); }

std::string Program::graph_text() const { return to_text(parts_->engine->outline()); }

std::string Program::plan_text() const {
  std::string text;
  for (size_t i = 0; i < parts_->engine->outline().methods.size(); ++i) text += parts_->engine->describe_plan(i);
  return text;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const kernels::Microkernels& set : kernels::supported_instruction_sets()) names.emplace_back(set.name);
  return names;
}

}  // namespace kiln
