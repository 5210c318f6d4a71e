#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "core/strides.h"
#include "engine/views.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/strided.h"
#include "ir/verifier.h"
#include "kernels/copy.h"
#include "passes/passes.h"

namespace kiln::engine {
namespace {

constexpr size_t kMaxBindings = 128;

// Convolution weights that change are kept as [taps..., in, out], the order in which kernels read them and write
// their gradients. State of the same shape, such as an optimiser's moments, follows suit.
StateSlots choose_slots(const Module& module) {
  std::vector<Type> weight_types;
  for (const Method& method : module.methods) {
    for (const Node& node : method.graph.nodes()) {
      if (node.op != Op::Conv && node.op != Op::ConvTranspose) continue;
      const Node& weights = method.graph[node.operands[1]];
      if (weights.op == Op::State && std::ranges::count(weight_types, weights.type) == 0)
        weight_types.push_back(weights.type);
    }
  }
  StateSlots slots;
  for (const auto& [name, entry] : module.state) {
    const Type type{entry.value.dtype(), to_shape(entry.value.shape())};
    const Sizes order =
        std::ranges::count(weight_types, type) > 0 ? taps_first(type.rank()) : axis_range(0, type.rank());
    slots.emplace(name, StateSlot{static_cast<int>(slots.size()), type, order});
  }
  return slots;
}

Tensor rearranged(const Tensor& from, const Sizes& from_strides, const Sizes& to_strides,
                  const kernels::Machine& machine) {
  Tensor to = Tensor::empty(from.dtype(), from.shape());
  kernels::Copy(size_of(from.dtype()), from.shape(), from_strides, to_strides, machine).run(from.bytes(), to.bytes());
  return to;
}

Sizes strides_in(const StateSlot& slot) { return evaluate(dense_strides(slot.type.shape, slot.order), {}); }

// A graph sees each input as its own, so one that it changes must not be another's memory too.
void refuse_overlaps(const Method& method, std::span<const Tensor> inputs) {
  for (const auto& [index, id] : method.graph.input_writes) {
    const Tensor& changed = inputs[index];
    for (int other = 0; other < std::ssize(inputs); ++other) {
      const bool apart = other == index || inputs[other].bytes() >= changed.bytes() + changed.byte_size() ||
                         changed.bytes() >= inputs[other].bytes() + inputs[other].byte_size();
      require<InputError>(apart, "{}() changes '{}' in place, so it must not share memory with '{}'. Pass a clone.",
                          method.name, method.input_names[index], method.input_names[other]);
    }
  }
}

std::string describe(const Plan& plan, const std::vector<View>& views) {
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

Engine::Engine(Module module, const Settings& settings)
    : module_(std::move(module)),
      settings_(settings),
      slots_(choose_slots(module_)),
      prepared_(module_.methods.size()) {
  for (auto& [name, entry] : module_.state) entry.value = {};
}

size_t Engine::method_index(std::string_view name) const {
  const auto found = std::ranges::find(module_.methods, name, &Method::name);
  if (found != module_.methods.end()) return found - module_.methods.begin();
  std::vector<std::string> names;
  names.reserve(module_.methods.size());
  for (const Method& method : module_.methods) names.push_back(method.name);
  fail<InputError>("This program has no method '{}'. It has: {}.", name, join(names, ", "));
}

Tensor Engine::adopt(const std::string& name, const Tensor& value) const {
  const Type type{value.dtype(), to_shape(value.shape())};
  require<InputError>(type == slot(name).type, "'{}' is {}, but this program holds {}.", name, type, slot(name).type);
  return rearranged(value, row_major_strides(value.shape()), strides_in(slot(name)), settings_.machine);
}

StateValues Engine::adopt(State state) const {
  StateValues values;
  // Each original goes as soon as it is copied, so the weights are never held twice over.
  for (const auto& [name, slot] : slots_) values.push_back(adopt(name, std::exchange(state.at(name).value, {})));
  return values;
}

Tensor Engine::release(const std::string& name, const StateValues& values) const {
  const Tensor& value = values[slot(name).index];
  return rearranged(value, strides_in(slot(name)), row_major_strides(value.shape()), settings_.machine);
}

State Engine::release(const StateValues& values) const {
  State state = module_.state;
  for (auto& [name, entry] : state) entry.value = release(name, values);
  return state;
}

const Plan& Engine::plan_of(size_t method, const std::scoped_lock<std::mutex>& /*held*/) const {
  Prepared& prepared = prepared_[method];
  if (!prepared.plan) {
    const Graph expanded = expand_composites(module_.methods[method].graph, runs_whole);
    prepared.graph = remove_dead_nodes(fold_constants(simplify(expanded)));
    prepared.plan = make_plan(prepared.graph, slots_);
  }
  return *prepared.plan;
}

std::shared_ptr<const Binding> Engine::binding_for(size_t method, const Sizes& symbols) const {
  Prepared& prepared = prepared_[method];
  const std::scoped_lock lock(prepared.mutex);
  auto& bindings = prepared.bindings;
  const auto found = std::ranges::find_if(bindings, [&](const auto& entry) { return entry.first == symbols; });
  if (found != bindings.end()) {
    bindings.splice(bindings.begin(), bindings, found);
    return found->second;
  }
  const Plan& plan = plan_of(method, lock);
  verify_sizes(prepared.graph, symbols);
  bindings.emplace_front(symbols, std::make_shared<const Binding>(plan, symbols, settings_, packings_));
  if (bindings.size() > kMaxBindings) bindings.pop_back();
  return bindings.front().second;
}

std::vector<Tensor> Engine::run(size_t method, std::span<const Tensor> inputs, const StateValues& state,
                                std::vector<StepTime>* times) const {
  const Sizes symbols = bind_symbols(module_.methods[method], inputs);
  refuse_overlaps(module_.methods[method], inputs);
  return binding_for(method, symbols)->run(inputs, state, arenas_, times);
}

std::string Engine::describe_plan(size_t method) const {
  const Plan& plan = plan_of(method, std::scoped_lock(prepared_[method].mutex));
  std::string text = message("plan of {:?}\n", module_.methods[method].name);
  for (const Step& step : plan.steps) {
    text += message("  {}  # {:?}\n    reads {}\n    writes {}\n", step.operators, step.origin->module,
                    describe(plan, step.reads), describe(plan, step.writes));
  }
  return text;
}

}  // namespace kiln::engine
