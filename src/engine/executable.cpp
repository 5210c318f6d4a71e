#include "engine/executable.h"

#include <algorithm>

#include "core/interrupt.h"
#include "engine/plan/arena.h"
#include "engine/rewrites/kv_cache.h"
#include "engine/rewrites/rewrites.h"
#include "ir/control.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "reference/control.h"

namespace kiln::engine {
namespace {

constexpr size_t kMaxBindings = 128;
constexpr int64_t kNoValue = -1;

// The module's own passes stop at a subgraph, whose weights were only its inputs then.
Graph optimized(Graph graph) {
  for (const auto pass : {simplify, merge_duplicates, fold_constants, fold_scales})
    graph = remove_dead_nodes(pass(graph));
  return graph;
}

bool has_type(const Tensor& tensor, const Type& type, SymbolValues symbols) {
  return tensor.defined() && tensor.dtype() == type.dtype &&
         std::ranges::equal(tensor.shape(), type.shape,
                            [&](int64_t size, const Dim& dim) { return size == dim.evaluate(symbols); });
}

std::string describe_views(const Plan& plan, const std::vector<View>& views) {
  constexpr std::string_view kStorageNames[] = {"arena", "input", "output", "state", "constant"};
  std::vector<std::string> parts;
  parts.reserve(views.size());
  for (const View& view : views) {
    parts.push_back(message("{}#{} {} by {}", kStorageNames[static_cast<int>(plan.buffers[view.buffer].storage)],
                            view.buffer, view.shape, view.strides));
  }
  return join(parts, ", ");
}

}  // namespace

Executable::Executable(const Graph& graph, const StateSlots& state, Backend& backend)
    : backend_(backend),
      stages_(split_into_stages(prepare(graph, [&](const Node& node) { return backend.keeps_whole(node); }))),
      planned_(stages_.list.size()) {
  for (size_t number = 0; number < planned_.size(); ++number) {
    Stage& stage = stages_.list[number];
    Planned& planned = planned_[number];
    if (updates_a_cache(stage.graph)) stage.graph = with_checks_first(stage.graph);
    planned.plan = make_plan(stage.graph, state, backend, backend.constants());
    backend.survey(planned.plan);
    strip_constants(stage.graph);
    planned.reads_symbol.resize(graph.symbols.size());
    for (const Node& node : stage.graph.nodes()) {
      for (int symbol : symbols_of(node)) planned.reads_symbol.at(symbol) = true;
    }
    for (auto& [subgraph, body] : stage.subgraphs)
      planned.executables[subgraph.get()] =
          std::make_unique<const Executable>(optimized(std::move(body)), StateSlots(), backend);
    stage.subgraphs.clear();
  }
}

std::shared_ptr<const BoundPlan> Executable::binding_for(size_t stage, Sizes symbols) const {
  const Planned& planned = planned_[stage];
  const Graph& graph = stages_.list[stage].graph;
  for (size_t i = 0; i < symbols.size(); ++i) {
    if (!planned.reads_symbol[i]) symbols[i] = kNoValue;
  }
  const std::scoped_lock lock(planned.mutex);
  auto& bindings = planned.bindings;
  const auto found = std::ranges::find_if(bindings, [&](const auto& entry) { return entry.first == symbols; });
  if (found != bindings.end()) {
    bindings.splice(bindings.begin(), bindings, found);
    return found->second;
  }
  verify_sizes(graph, symbols);
  bindings.emplace_front(symbols, backend_.bind(planned.plan, symbols));
  if (bindings.size() > kMaxBindings) bindings.pop_back();
  return bindings.front().second;
}

std::vector<Tensor> Executable::run_piece(size_t stage, const Sizes& symbols, const std::vector<Tensor>& slots,
                                          const CallContext& call) const {
  const Stage& piece = stages_.list[stage];
  if (planned_[stage].plan.steps.empty() && piece.graph.outputs.empty()) return {};
  const std::shared_ptr<const BoundPlan> binding = binding_for(stage, symbols);
  std::vector<Tensor> inputs;
  inputs.reserve(piece.takes.size());
  for (int slot : piece.takes) {
    const Node& input = piece.graph[piece.graph.inputs()[inputs.size()]];
    if (!has_type(slots[slot], input.type, symbols)) {
      fail<InputError>("A branch or loop is given the shape {} where it takes {}, {}", slots[slot].shape(),
                       input.type.shape, *input.origin);
    }
    inputs.push_back(slots[slot]);
  }
  return binding->run(inputs, call.state, call.times);
}

void Executable::run_control(size_t stage, Sizes& symbols, std::vector<Tensor>& slots, const CallContext& call) const {
  const Stage& control = stages_.list[stage];
  std::vector<Tensor> operands;
  operands.reserve(control.operands.size());
  for (int slot : control.operands) operands.push_back(slot < 0 ? Tensor() : slots[slot]);
  const std::vector<Tensor> results = reference::run_control(
      control.controls[0], operands, [&](const Subgraph& subgraph, std::span<const Tensor> inputs) {
        return planned_[stage].executables.at(subgraph.get())->run(symbols, inputs, call);
      });
  for (size_t i = 0; i < control.controls.size(); ++i) {
    const Tensor result = reference::accept_result(control.controls[i], results, control.graph.symbols, symbols);
    // An operand that comes back as it was may be an input that the last stage changes.
    const bool is_operand = std::ranges::count(operands, result.bytes(), &Tensor::bytes) > 0;
    slots[control.results[i]] = is_operand ? result.clone() : result;
  }
}

std::vector<Tensor> Executable::run(Sizes symbols, std::span<const Tensor> inputs, const CallContext& call) const {
  std::vector<Tensor> slots(stages_.slots);
  std::ranges::copy(inputs, slots.begin());
  for (size_t number = 0;; ++number) {
    stop_if_asked();
    const Stage& stage = stages_.list[number];
    std::vector<Tensor> outputs = run_piece(number, symbols, slots, call);
    if (stage.controls.empty()) return outputs;
    for (size_t i = 0; i < outputs.size(); ++i) slots[stage.gives[i]] = std::move(outputs[i]);
    run_control(number, symbols, slots, call);
    for (int slot : stage.spent) slots[slot] = {};
  }
}

int64_t Executable::working_bytes(const Sizes& symbols) const {
  int64_t arena = 0;
  int64_t results = 0;
  for (const Planned& planned : planned_) {
    arena = std::max(arena, place_buffers(planned.plan, symbols).bytes);
    for (const Type& type : planned.plan.outputs)
      results += element_count(evaluate(type.shape, symbols)) * size_of(type.dtype);
    for (const auto& [subgraph, body] : planned.executables) arena = std::max(arena, body->working_bytes(symbols));
  }
  return arena + results;
}

std::string Executable::describe(const std::string& indent) const {
  std::string text;
  for (size_t number = 0; number < planned_.size(); ++number) {
    const Plan& plan = planned_[number].plan;
    for (const Step& step : plan.steps) {
      text += message("{0}{1}  # {2:?}\n{0}  reads {3}\n{0}  writes {4}\n", indent, step.operators, step.origin->module,
                      describe_views(plan, step.reads), describe_views(plan, step.writes));
    }
    if (stages_.list[number].controls.empty()) continue;
    const Node& control = stages_.list[number].controls[0];
    text += message("{}{}  # {:?}\n", indent, control.op, control.origin->module);
    for (const auto& [name, attribute] : control.attributes.entries()) {
      if (const auto* subgraph = std::get_if<Subgraph>(&attribute)) {
        text += message("{}  {}\n{}", indent, name,
                        planned_[number].executables.at(subgraph->get())->describe(indent + "    "));
      }
    }
  }
  return text;
}

}  // namespace kiln::engine
