#include <algorithm>
#include <queue>

#include "export/executorch/edge.h"
#include "formats/executorch/kernels.h"

namespace kiln::executorch {
namespace {

using Run = std::vector<const Step*>;

bool is_delegated(const Step& step) { return step.kind == Step::Kind::Xnnpack; }

// Steps with no fence among them. Each gets a turn: portable kernels have the even turns, and a delegate each odd one.
class Schedule {
 public:
  Schedule(const EdgeMethod& method, std::span<const Step> steps) : steps_(steps), readers_(steps.size()) {
    std::map<Slot, int> writers;
    for (int index = 0; index < std::ssize(steps); ++index) {
      const auto follow = [&](Slot slot, int gap) {
        if (writers.contains(slot)) readers_[writers.at(slot)].push_back({index, gap});
      };
      for (const Slot slot : method.reads_of(steps[index])) {
        const auto view = method.views.find(slot);
        if (view == method.views.end()) {
          follow(slot, 0);
          continue;
        }
        follow(view->second.source, is_delegated(steps[index]) && !view->second.delegated_sizes ? 1 : 0);
        for (const Slot size : pte::with_items(method.values, {view->second.sizes})) follow(size, 0);
      }
      for (const Slot slot : steps[index].results) writers[slot] = index;
    }
  }

  std::vector<Run> runs() const {
    const std::vector<int> turn = turns();
    std::vector<Run> runs(turn.empty() ? 0 : std::ranges::max(turn) + 1);
    for (const int index : order()) runs[turn[index]].push_back(&steps_[index]);
    std::erase_if(runs, [](const Run& run) { return run.empty(); });
    return runs;
  }

 private:
  struct Reader {
    int index;
    /// The fewest turns that it comes later by.
    int gap;
  };

  // The earliest turns give the fewest delegates. Each step then waits for its first reader, so that a backward
  // pass's work is not done, and held in memory, during the forward pass.
  std::vector<int> turns() const {
    std::vector<int> turn(steps_.size());
    const auto is_wrong_kind = [&](int index) { return (turn[index] % 2 == 1) != is_delegated(steps_[index]); };
    for (int index = 0; index < std::ssize(turn); ++index) {
      if (is_wrong_kind(index)) ++turn[index];
      for (const Reader& reader : readers_[index]) {
        turn[reader.index] = std::max(turn[reader.index], turn[index] + reader.gap);
      }
    }
    const std::set<int> taken(turn.begin(), turn.end());
    for (int index = static_cast<int>(turn.size()); index-- > 0;) {
      if (readers_[index].empty()) continue;
      turn[index] = *taken.rbegin();
      for (const Reader& reader : readers_[index]) turn[index] = std::min(turn[index], turn[reader.index] - reader.gap);
      while (is_wrong_kind(index) || !taken.contains(turn[index])) --turn[index];
    }
    return turn;
  }

  std::vector<int> order() const {
    std::vector<int> waits(steps_.size());
    for (const std::vector<Reader>& readers : readers_) {
      for (const Reader& reader : readers) ++waits[reader.index];
    }
    using Entry = std::pair<int64_t, int>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready;
    for (int index = 0; index < std::ssize(waits); ++index) {
      if (waits[index] == 0) ready.emplace(steps_[index].position, index);
    }
    std::vector<int> order;
    while (!ready.empty()) {
      order.push_back(ready.top().second);
      ready.pop();
      for (const Reader& reader : readers_[order.back()]) {
        if (--waits[reader.index] == 0) ready.emplace(steps_[reader.index].position, reader.index);
      }
    }
    return order;
  }

  std::span<const Step> steps_;
  std::vector<std::vector<Reader>> readers_;
};

class DelegateBuilder {
 public:
  explicit DelegateBuilder(const EdgeMethod& method) : method_(method) {}

  void add(const Step& step) {
    xnn::Node node = step.node;
    for (const Slot slot : step.arguments) node.inputs.push_back(read(slot));
    if (step.rounded_axes > 0) node.inputs[0] = rounded(node.inputs[0], step.rounded_axes);
    node.outputs = {made_[step.results[0]] = add_value(step.results[0])};
    graph.nodes.push_back(std::move(node));
  }

  void give(Slot slot) {
    graph.values[made_.at(slot)].is_output = true;
    pass(slot, made_.at(slot));
  }

  xnn::Graph graph;
  std::vector<Slot> arguments;

 private:
  int add_value(Slot slot) {
    const pte::TensorValue& tensor = *method_.tensor(slot);
    graph.values.push_back({tensor.dtype, tensor.sizes, method_.is_constant(slot) ? tensor.data : Tensor()});
    if (const auto found = method_.quantizations.find(method_.owner_of(slot)); found != method_.quantizations.end()) {
      graph.values.back().quantization = found->second;
      if (found->second.is_packed) graph.values.back().sizes.back() *= 2;
    }
    return static_cast<int>(graph.values.size()) - 1;
  }

  // Such a value cannot leave its delegate, so each makes its own.
  int rounded(int value, int axes) {
    const auto [entry, is_new] = rounded_.try_emplace({value, axes}, graph.values.size());
    if (is_new) {
      graph.values.push_back({.dtype = DType::Int8,
                              .sizes = graph.values[value].sizes,
                              .quantization = {{.scheme = xnn::Quantization::Scheme::Dynamic, .axis = axes}}});
      graph.nodes.push_back({.kind = xnn::Kind::Convert, .inputs = {value}, .outputs = {entry->second}});
    }
    return entry->second;
  }

  void pass(Slot slot, int value) {
    graph.values[value].argument = arguments.size();
    arguments.push_back(slot);
  }

  int read(Slot slot) {
    // The runtime frees a constant once a layer has packed it, so no two readers share one.
    if (method_.is_constant(slot)) return add_value(slot);
    if (const auto found = made_.find(slot); found != made_.end()) return found->second;
    const int value = made_[slot] = add_value(slot);
    const auto source = made_.find(method_.owner_of(slot));
    if (method_.views.contains(slot) && source != made_.end() && !graph.values[source->second].argument) {
      graph.nodes.push_back({.kind = xnn::Kind::Reshape,
                             .inputs = {source->second},
                             .outputs = {value},
                             .sizes = method_.views.at(slot).delegated_sizes.value()});
    } else {
      pass(slot, value);
    }
    return value;
  }

  const EdgeMethod& method_;
  std::map<Slot, int> made_;
  std::map<std::pair<int, int>, int> rounded_;
};

class Partitioner {
 public:
  explicit Partitioner(const EdgeMethod& edge)
      : edge_(edge), method_{.values = edge.values, .inputs = edge.inputs, .outputs = edge.outputs} {
    for (const Step& step : edge.steps) {
      for (const Slot slot : edge.reads_of(step)) ++read_counts_[edge.owner_of(slot)];
    }
    for (const Slot slot : edge.outputs) ++read_counts_[edge.owner_of(slot)];
  }

  pte::Method run() {
    for (auto first = edge_.steps.begin();; ++first) {
      const auto fence = std::ranges::find_if(first, edge_.steps.end(), &Step::is_fence);
      for (const Run& run : Schedule(edge_, {first, fence}).runs()) add_run(run);
      if (fence == edge_.steps.end()) break;
      first = fence;
      add_step(*fence);
      shown_.clear();
    }
    show_views(edge_.outputs);
    for (pte::Instruction& instruction : method_.instructions) {
      if (instruction.action == pte::Action::JumpUnless) instruction.target = labels_.at(instruction.target);
    }
    return std::move(method_);
  }

 private:
  void add_run(std::span<const Step* const> run) {
    if (is_delegated(*run[0])) return add_delegate(run);
    for (const Step* step : run) add_step(*step);
  }

  void add_delegate(std::span<const Step* const> run) {
    DelegateBuilder delegate(edge_);
    std::map<Slot, int> read_inside;
    for (const Step* step : run) {
      delegate.add(*step);
      for (const Slot slot : step->arguments) ++read_inside[edge_.owner_of(slot)];
    }
    for (const Step* step : run) {
      if (read_inside[step->results[0]] < read_counts_[step->results[0]]) delegate.give(step->results[0]);
    }
    if (std::ssize(delegate.arguments) > xnn::kMaxArguments) {
      add_delegate(run.first(run.size() / 2));
      return add_delegate(run.subspan(run.size() / 2));
    }
    show_views(delegate.arguments);
    method_.instructions.push_back(
        {pte::Action::Delegate, static_cast<int>(method_.delegates.size()), delegate.arguments});
    method_.delegates.push_back({std::string(xnn::kBackend), std::move(delegate.graph)});
  }

  void add_step(const Step& step) {
    show_views(edge_.reads_of(step));
    if (step.kind == Step::Kind::Label) {
      labels_[step.label] = static_cast<int>(method_.instructions.size());
    } else if (step.kind == Step::Kind::JumpUnless) {
      method_.instructions.push_back({pte::Action::JumpUnless, step.label, step.arguments});
    } else {
      add_call(step.kernel, step.arguments);
    }
  }

  void add_call(std::string_view kernel, std::vector<Slot> arguments) {
    const auto index = std::ranges::find(method_.kernels, kernel) - method_.kernels.begin();
    if (index == std::ssize(method_.kernels)) method_.kernels.emplace_back(kernel);
    method_.instructions.push_back({pte::Action::Kernel, static_cast<int>(index), std::move(arguments)});
  }

  // A fixed view of planned memory needs no instruction, as the plan gives it the same place.
  void show_views(const std::vector<Slot>& slots) {
    for (const Slot slot : slots) {
      const Slot owner = edge_.owner_of(slot);
      const bool is_planned = !edge_.is_constant(owner) && !edge_.unplanned.contains(owner);
      if (owner == slot || (is_planned && !edge_.tensor(slot)->is_dynamic) || !shown_.insert(slot).second) continue;
      add_call(pte::kViewKernel, {owner, edge_.views.at(slot).sizes, slot});
    }
  }

  const EdgeMethod& edge_;
  pte::Method method_;
  std::map<Slot, int> read_counts_;
  std::map<int, int> labels_;
  std::set<Slot> shown_;
};

}  // namespace

pte::Method partition(const EdgeMethod& method) { return Partitioner(method).run(); }

}  // namespace kiln::executorch
