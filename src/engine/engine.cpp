#include "engine/engine.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/elements.h"
#include "core/strides.h"
#include "engine/nodes.h"
#include "engine/plan/views.h"
#include "ir/builder.h"
#include "ir/strided.h"
#include "ir/verifier.h"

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
    const Sizes order = std::ranges::count(weight_types, type) > 0 ? taps_first(type.rank()) : row_major(type.rank());
    slots.emplace(name, StateSlot{static_cast<int>(slots.size()), type, order});
  }
  for (const Method& method : module.methods) {
    for (const auto& [name, id] : method.graph.state_writes)
      slots.at(name).is_cache |= is_update(method.graph[beneath_views(method.graph, id)].op);
  }
  return slots;
}

int64_t bytes_of_constants(const Graph& graph, std::set<const void*>& counted) {
  if (!counted.insert(&graph).second) return 0;
  int64_t bytes = 0;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::Cond) {
      for (const char* side : {"then", "else"}) bytes += bytes_of_constants(*node.attributes.subgraph(side), counted);
    }
    if (node.op != Op::Constant) continue;
    const Tensor& value = node.attributes.tensor("value");
    if (counted.insert(value.bytes()).second) bytes += value.byte_size();
  }
  return bytes;
}

int64_t bytes_of_constants(const Module& module) {
  int64_t bytes = 0;
  std::set<const void*> counted;
  for (const Method& method : module.methods) bytes += bytes_of_constants(method.graph, counted);
  return bytes;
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

State compacted(State state) {
  for (auto& [name, entry] : state) {
    if (is_uniform(entry.value)) entry.value = filled(entry.value.dtype(), {}, entry.value.bytes());
  }
  return state;
}

Engine::Engine(Module module, std::unique_ptr<Backend> backend)
    : outline_(std::move(module)),
      slots_(choose_slots(outline_)),
      backend_(std::move(backend)),
      constant_bytes_(bytes_of_constants(outline_)),
      executables_(outline_.methods.size()) {
  for (auto& [name, entry] : outline_.state) entry.value = {};
  for (Method& method : outline_.methods) taken_.push_back(backend_->constants().take_from(method.graph));
}

Module Engine::module() const {
  Module module = outline_;
  std::map<int, Tensor> recovered;
  for (size_t i = 0; i < taken_.size(); ++i)
    backend_->constants().restore(module.methods[i].graph, taken_[i], recovered);
  return module;
}

size_t Engine::method_index(std::string_view name) const {
  const auto found = std::ranges::find(outline_.methods, name, &Method::name);
  if (found != outline_.methods.end()) return found - outline_.methods.begin();
  std::vector<std::string> names;
  names.reserve(outline_.methods.size());
  for (const Method& method : outline_.methods) names.push_back(method.name);
  fail<InputError>("This program has no method '{}'. It has: {}.", name, join(names, ", "));
}

// An empty cache takes memory only as it fills. Other state is all in use at once, and gains from huge pages.
Tensor Engine::spread(const StateSlot& slot, const Tensor& uniform) const {
  const Sizes shape = evaluate(slot.type.shape, {});
  if (slot.is_cache) return filled(uniform.dtype(), shape, uniform.bytes());
  Tensor value = Tensor::empty(uniform.dtype(), shape);
  backend_->copy(uniform, Sizes(shape.size(), 0), value, row_major_strides(shape));
  return value;
}

Tensor Engine::adopt(const std::string& name, const Tensor& value) const {
  const Type type{value.dtype(), to_shape(value.shape())};
  require<InputError>(type == slot(name).type, "'{}' is {}, but this program holds {}.", name, type, slot(name).type);
  if (is_uniform(value)) return spread(slot(name), value);
  Tensor own = Tensor::empty(value.dtype(), value.shape());
  backend_->copy(value, row_major_strides(value.shape()), own, strides_in(slot(name)));
  return own;
}

StateValues Engine::adopt(State state) const {
  StateValues values;
  // Each original goes as soon as it is copied, so the weights are never held twice over.
  for (const auto& [name, slot] : slots_) {
    const Tensor value = std::exchange(state.at(name).value, {});
    values.push_back(value.rank() == 0 ? spread(slot, value) : adopt(name, value));
  }
  return values;
}

StateValues Engine::copy_of(const StateValues& values) const {
  StateValues copies;
  for (const auto& [name, slot] : slots_) {
    const Tensor& value = values[slot.index];
    copies.push_back(is_uniform(value) ? spread(slot, value) : value.clone());
  }
  return copies;
}

Tensor Engine::release(const std::string& name, const StateValues& values) const {
  const Tensor& value = values[slot(name).index];
  if (is_uniform(value)) return filled(value.dtype(), value.shape(), value.bytes());
  Tensor plain = Tensor::empty(value.dtype(), value.shape());
  backend_->copy(value, strides_in(slot(name)), plain, row_major_strides(value.shape()));
  return plain;
}

State Engine::release(const StateValues& values) const {
  State state = outline_.state;
  for (auto& [name, entry] : state) entry.value = release(name, values);
  return state;
}

// No constant can go until every method has been planned, so where that matters they are all planned together.
const Executable& Engine::executable_of(size_t method) const {
  constexpr int64_t kFewBytes = int64_t{1} << 20;
  const std::scoped_lock lock(mutex_);
  if (executables_[method]) return *executables_[method];
  const auto plan = [&](size_t index) {
    Graph graph = outline_.methods[index].graph;
    std::map<int, Tensor> recovered;
    backend_->constants().restore(graph, taken_[index], recovered);
    executables_[index] = std::make_unique<const Executable>(graph, slots_, *backend_);
  };
  for (size_t other = 0; constant_bytes_ > kFewBytes && other < executables_.size(); ++other) {
    if (other != method && !executables_[other]) plan(other);
  }
  plan(method);
  if (std::ranges::count(executables_, nullptr, &std::unique_ptr<const Executable>::get) == 0)
    backend_->constants().seal();
  return *executables_[method];
}

std::vector<Tensor> Engine::run(size_t method, std::span<const Tensor> inputs, const StateValues& state,
                                std::vector<StepTime>* times) const {
  Sizes symbols = bind_symbols(outline_.methods[method], inputs);
  refuse_overlaps(outline_.methods[method], inputs);
  const size_t earlier = times != nullptr ? times->size() : 0;
  std::vector<Tensor> results = executable_of(method).run(std::move(symbols), inputs, {state, times});
  if (times != nullptr) merge_rounds(*times, earlier);
  return results;
}

int64_t Engine::bytes_needed(size_t method, Sizes symbols) const {
  const std::vector<Symbol>& declared = outline_.methods[method].graph.symbols;
  symbols.resize(declared.size());  // compiling adds sizes that come from the data, as for a chunked loss
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Symbol& symbol = declared[i];
    require<UnsupportedError>(
        !symbol.from_data || symbol.max != kUnbounded,
        "The memory cannot be known beforehand: the size {} comes from the data, and has no bound.", symbol.name);
    if (symbol.from_data) symbols[i] = symbol.max;
  }
  int64_t bytes = constant_bytes_ + executable_of(method).working_bytes(symbols);
  for (const auto& [name, slot] : slots_) bytes += product(slot.type.shape).constant() * size_of(slot.type.dtype);
  return bytes;
}

std::string Engine::describe_plan(size_t method) const {
  return message("plan of {:?}\n{}", outline_.methods[method].name, executable_of(method).describe("  "));
}

}  // namespace kiln::engine
