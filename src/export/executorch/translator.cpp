#include "export/executorch/translator.h"

#include <algorithm>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/executorch/calling.h"

namespace kiln::executorch {
namespace {

using exporting::constant_key;

constexpr double kMaxSize = std::numeric_limits<int32_t>::max();

int64_t largest(const Dim& size) {
  const double bound = size.bounds().max;
  require<UnsupportedError>(bound <= kMaxSize || size.is_constant(),
                            "the size {} has no upper bound, which the memory plan needs. Give each dynamic dimension "
                            "one, with max_size= (--max-size) or as in Dim(\"batch\", max=32), or bound a size from "
                            "the data with torch._check",
                            size);
  require<UnsupportedError>(bound <= kMaxSize, "the size {} passes the format's limit of 2^31 - 1", size);
  return static_cast<int64_t>(std::max(bound, 0.0));
}

pte::TensorValue tensor_like(const Tensor& value) {
  return {.dtype = value.dtype(), .sizes = value.shape(), .order = axis_range(0, value.rank()), .data = value};
}

// Checks that need no floats run before the first delegate, as the schedule gives each its earliest turn.
bool checks_come_first(const Graph& graph) {
  std::vector<bool> follows_floats;
  for (const Node& node : graph.nodes()) {
    follows_floats.push_back(is_floating(node.type.dtype) ||
                             std::ranges::any_of(node.operands, [&](NodeId id) -> bool { return follows_floats[id]; }));
    if (node.op == Op::While || (follows_floats.back() && (must_run(node) || node.op == Op::CheckIndex))) return false;
  }
  return true;
}

// A rounded value is also written as floats before it is known whether any reader needs those.
void drop_unread_nodes(EdgeMethod& method) {
  std::set<Slot> read;
  for (const Slot slot : method.outputs) read.insert(method.owner_of(slot));
  std::vector<Step> kept;
  for (auto step = method.steps.rbegin(); step != method.steps.rend(); ++step) {
    if (step->kind == Step::Kind::Xnnpack && !read.contains(step->results[0])) continue;
    for (const Slot slot : method.reads_of(*step)) read.insert(method.owner_of(slot));
    kept.push_back(std::move(*step));
  }
  std::ranges::reverse(kept);
  method.steps = std::move(kept);
}

}  // namespace

EdgeMethod Translator::translate(const Method& method, const Options& options) {
  const Graph& graph = *(graph_ = &method.graph);
  uses_ = graph.use_counts();
  checks_come_first_ = checks_come_first(graph);
  std::vector<Slot> inputs;
  for (const NodeId id : graph.inputs()) {
    try {
      inputs.push_back(tensor(graph[id].type));
    } catch (const UnsupportedError& error) {
      fail<UnsupportedError>("ExecuTorch cannot take '{}': {}.", method.input_names[inputs.size()], error.what());
    }
    // The runtime copies an input into its plan, where a change to it would not reach the caller.
    const bool is_changed = graph.input_writes.contains(static_cast<int>(inputs.size()) - 1);
    if (!options.plans_inputs || is_changed) edge_.unplanned.insert(inputs.back());
  }
  for (const Leaf& leaf : arguments_of(method).leaves) {
    edge_.inputs.push_back(leaf.kind == Leaf::Kind::Fixed ? add(leaf.fixed) : inputs.at(leaf.index));
  }
  fill_shared_state();
  const exporting::MethodResults results = emit_method(method, inputs);
  position_ = graph.size();

  std::vector<std::pair<Slot, Slot>> stores;
  for (const auto& [index, slot] : results.changed_inputs) stores.emplace_back(inputs[index], slot);
  for (const auto& [name, slot] : results.state) stores.emplace_back(state_slot(name), slot);
  std::set<Slot> changed;
  for (const auto& [target, source] : stores) changed.insert(target);
  std::vector<Leaf> leaves = results_of(method).leaves;
  const int count = static_cast<int>(results.outputs.size());
  for (int index = count - method.gradient_count; index < count; ++index) leaves.push_back({Leaf::Kind::Tensor, index});
  for (const Leaf& leaf : leaves) {
    switch (leaf.kind) {
      case Leaf::Kind::Fixed: edge_.outputs.push_back(add(leaf.fixed)); break;
      case Leaf::Kind::Number: edge_.outputs.push_back(tensor_as_size(results.outputs.at(leaf.index))); break;
      case Leaf::Kind::Tensor: edge_.outputs.push_back(as_output(results.outputs.at(leaf.index), options, changed));
    }
  }
  for (const std::string& name : std::span(method.output_names).last(method.gradient_count)) {
    edge_.outputs.push_back(state_slot(name));
  }
  overwrite_all(stores);
  drop_unread_nodes(edge_);
  return std::move(edge_);
}

// On an empty tensor, the portable selections abort the process, and XNNPACK fails in every file that is loaded.
void Translator::refuse_if_empty(const Shape& shape) {
  for (const Dim& extent : shape) {
    if (extent.bounds().min > 0 || !checked_sizes_.insert(to_text(extent)).second) continue;
    require_zero(size_as_tensor(number("eq.Scalar", {whole(extent), integer(0)}, DType::Bool)));
  }
}

// A result is copied if its memory is of the wrong kind, or is about to change.
Slot Translator::as_output(Slot slot, const Options& options, const std::set<Slot>& changed) {
  const Slot owner = edge_.owner_of(slot);
  const bool is_own = !edge_.is_constant(owner) && !edge_.tensor(owner)->place && !edge_.unplanned.contains(owner) &&
                      !changed.contains(owner);
  if (options.plans_outputs) return is_own ? slot : copy_of(slot);
  if (!is_own || owner != slot || std::ranges::count(edge_.inputs, slot) > 0) slot = copy_of(slot);
  edge_.unplanned.insert(slot);
  return slot;
}

Slot Translator::emit(Value x) {
  // Whatever a node needs is written just before it, and then scheduled as early as the graph has that node.
  if (depth_ == 0) position_ = x.id();
  struct Nested {
    int& depth;
    explicit Nested(int& counter) : depth(++counter) {}
    ~Nested() { --depth; }
  } const nested(depth_);
  if (x.op() == Op::State) return state_slot(x.attributes().text("name"));
  if (const std::optional<Slot> state = x.op() == Op::Put ? put_in_place(x) : std::nullopt) return *state;
  if (x.op() == Op::Take && exporting::is_narrow_constant(x.operand(0))) return embedding(x);
  const bool only_reshapes =
      x.op() == Op::Permute && !exporting::channels_last_layer(x) && exporting::is_only_reshape(x);
  if (x.op() == Op::Reshape || only_reshapes) return view(slot(x.operand(0)), x.type());
  const std::optional<Slot> result = lowering_.delegates ? delegated(x) : std::nullopt;
  if (result || (has_trait(x.op(), Trait::Reduction | Trait::ArgReduction) && x.op() != Op::Sum))
    refuse_if_empty(x.operand(0).shape());
  return result ? *result : portable(x);
}

Slot Translator::emit_constant(const Tensor& value) {
  const auto [entry, is_new] = constants_.try_emplace(constant_key(value));
  if (is_new) entry->second = add(tensor_like(value));
  return entry->second;
}

Slot Translator::add(pte::Value value) {
  edge_.values.push_back(std::move(value));
  return static_cast<Slot>(edge_.values.size()) - 1;
}

Slot Translator::integer(int64_t number) {
  const auto [entry, is_new] = integers_.try_emplace(number);
  if (is_new) entry->second = add(number);
  return entry->second;
}

Slot Translator::integers(const Shape& shape) {
  pte::IntegerList list;
  for (const Dim& number : shape) list.ids.push_back(whole(number));
  return add(list);
}

Slot Translator::tensor(const Type& type) {
  pte::TensorValue value{
      .dtype = type.dtype, .is_dynamic = !is_static(type.shape), .order = axis_range(0, type.rank())};
  for (const Dim& size : type.shape) value.sizes.push_back(largest(size));
  return add(value);
}

Slot Translator::view(Slot source, const Type& type) {
  source = edge_.owner_of(source);
  const pte::TensorValue whole = *edge_.tensor(source);
  if (is_static(type.shape) && edge_.is_constant(source) && product(type.shape) == whole.data.size()) {
    return emit_constant(whole.data.reshaped(evaluate(type.shape, {})));
  }
  const std::pair key{source, to_text(type.shape)};
  if (const auto found = views_.find(key); found != views_.end()) return found->second;
  // Both the runtime and XNNPACK work out one size that is left open.
  const auto open = std::ranges::count(type.shape, false, &Dim::is_constant);
  Sizes delegated;
  for (const Dim& size : type.shape) delegated.push_back(size.is_constant() ? size.constant() : 0);
  const View description{source, integers(exporting::with_inferred_size(type.shape)),
                         open <= 1 ? std::optional(delegated) : std::nullopt};
  const Slot result = views_[key] = tensor(type);
  edge_.views.emplace(result, description);
  return result;
}

Step& Translator::add_step(Step step) {
  step.position = position_;
  step.origin = node() != nullptr ? node()->origin : graph_->origin;
  return edge_.steps.emplace_back(std::move(step));
}

Slot Translator::call(std::string_view kernel, std::vector<Slot> arguments, const Type& result) {
  const Slot out = tensor(result);
  arguments.insert(arguments.end(), {out, out});
  add_step({.kind = Step::Kind::Kernel,
            .kernel = kernel.find("::") == std::string_view::npos ? message("aten::{}", kernel) : std::string(kernel),
            .arguments = arguments,
            .results = {out}});
  return out;
}

Slot Translator::copy_of(Slot source) {
  const pte::TensorValue like = *edge_.tensor(source);
  const Slot copy = call("clone.out", {source, none()}, {like.dtype, to_shape(like.sizes)});
  std::get<pte::TensorValue>(edge_.values[copy]).is_dynamic = like.is_dynamic;
  return copy;
}

void Translator::overwrite(Slot target, Slot source) {
  add_step({.kind = Step::Kind::Kernel,
            .kernel = "aten::copy_",
            .arguments = {target, source, add(false), target},
            .is_fence = true});
}

void Translator::overwrite_all(std::vector<std::pair<Slot, Slot>> stores) {
  std::erase_if(stores, [](const auto& store) { return store.first == store.second; });
  std::set<Slot> targets;
  for (const auto& [target, source] : stores) targets.insert(target);
  for (auto& [target, source] : stores) {
    if (targets.contains(edge_.owner_of(source))) source = copy_of(source);
  }
  for (const auto& [target, source] : stores) overwrite(target, source);
}

Slot Translator::state_slot(const std::string& name) {
  if (const auto found = state_slots_.find(name); found != state_slots_.end()) return found->second;
  pte::TensorValue value = tensor_like(state_.at(name).value);
  value.place = {kStateArena, layout_.offsets.at(name)};
  value.name = name;
  if (layout_.shared.contains(name)) value.data = Tensor();
  return state_slots_[name] = add(value);
}

// A KV cache is not copied, provided that nothing reads its old value and nothing can refuse the call afterwards.
std::optional<Slot> Translator::put_in_place(Value x) {
  if (!checks_come_first_ || x.operand(0).op() != Op::State || !has_one_reader(x.operand(0)) ||
      x.operand(1).rank() != 1 || x.attributes().flag("accumulate")) {
    return std::nullopt;
  }
  const std::string& name = x.operand(0).attributes().text("name");
  const auto write = graph_->state_writes.find(name);
  if (write == graph_->state_writes.end() || write->second != x.id()) return std::nullopt;
  const Slot values = slot(x.operand(2));
  const auto is_delegated_writer = [&](const Step& step) {
    return step.kind == Step::Kind::Xnnpack && step.results[0] == edge_.owner_of(values);
  };
  if (std::none_of(edge_.steps.rbegin(), edge_.steps.rend(), is_delegated_writer)) return std::nullopt;
  const Slot state = state_slot(name);
  add_step(
      {.kind = Step::Kind::Kernel,
       .kernel = "aten::index_put_",
       .arguments = {state, index_list(slot(x.operand(1)), x.attributes().integer("axis")), values, add(false), state},
       .results = {state}});
  return state;
}

void Translator::fill_shared_state() {
  constexpr int64_t kFilled = 0x6b696c6e2d707465;
  if (layout_.shared.empty()) return;
  const Slot mark = add(pte::TensorValue{.dtype = DType::Int64, .place = pte::Place{kStateArena, 0}});
  const Slot filled = emit_constant(tensor_of<int64_t>(DType::Int64, {}, {kFilled}));
  const int end = labels_++;
  jump_unless(call("ne.Tensor_out", {mark, filled}, {DType::Bool, {}}), end);
  for (const std::string& name : layout_.shared) overwrite(state_slot(name), emit_constant(state_.at(name).value));
  overwrite(mark, filled);
  label(end);
}

}  // namespace kiln::executorch
