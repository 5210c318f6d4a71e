#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "core/strides.h"
#include "engine/views.h"
#include "ir/builder.h"
#include "ir/strided.h"
#include "ir/verifier.h"
#include "kernels/copy.h"

namespace kiln::engine {
namespace {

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

// A step in a loop gets one row, for all its rounds.
void merge_rounds(std::vector<StepTime>& times, size_t first) {
  std::map<const Step*, size_t> rows;
  size_t count = first;
  for (size_t i = first; i < times.size(); ++i) {
    const auto [row, is_new] = rows.try_emplace(times[i].step, count);
    if (is_new) {
      std::swap(times[count++], times[i]);
      continue;
    }
    times[row->second].flops += times[i].flops;
    times[row->second].seconds += times[i].seconds;
  }
  times.resize(count);
}

}  // namespace

Engine::Engine(Module module, const Settings& settings)
    : module_(std::move(module)),
      slots_(choose_slots(module_)),
      workplace_{settings},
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
  return rearranged(value, row_major_strides(value.shape()), strides_in(slot(name)), settings().machine);
}

StateValues Engine::adopt(State state) const {
  StateValues values;
  // Each original goes as soon as it is copied, so the weights are never held twice over.
  for (const auto& [name, slot] : slots_) values.push_back(adopt(name, std::exchange(state.at(name).value, {})));
  return values;
}

void Engine::restore(const State& state, const StateValues& values) const {
  for (const auto& [name, slot] : slots_) {
    const Tensor& from = state.at(name).value;
    kernels::Copy(size_of(from.dtype()), from.shape(), row_major_strides(from.shape()), strides_in(slot),
                  settings().machine)
        .run(from.bytes(), values[slot.index].bytes());
  }
}

Tensor Engine::release(const std::string& name, const StateValues& values) const {
  const Tensor& value = values[slot(name).index];
  return rearranged(value, strides_in(slot(name)), row_major_strides(value.shape()), settings().machine);
}

State Engine::release(const StateValues& values) const {
  State state = module_.state;
  for (auto& [name, entry] : state) entry.value = release(name, values);
  return state;
}

const Routine& Engine::routine_of(size_t method) const {
  Prepared& prepared = prepared_[method];
  const std::scoped_lock lock(prepared.mutex);
  return prepared.routine ? *prepared.routine : prepared.routine.emplace(module_.methods[method].graph, slots_);
}

std::vector<Tensor> Engine::run(size_t method, std::span<const Tensor> inputs, const StateValues& state,
                                std::vector<StepTime>* times) const {
  Sizes symbols = bind_symbols(module_.methods[method], inputs);
  refuse_overlaps(module_.methods[method], inputs);
  const size_t earlier = times != nullptr ? times->size() : 0;
  std::vector<Tensor> results = routine_of(method).run(std::move(symbols), inputs, {workplace_, state, times});
  if (times != nullptr) merge_rounds(*times, earlier);
  return results;
}

std::string Engine::describe_plan(size_t method) const {
  return message("plan of {:?}\n{}", module_.methods[method].name, routine_of(method).describe("  "));
}

}  // namespace kiln::engine
