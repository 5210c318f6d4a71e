// Gathers pointwise operators and sums over one shape into a single pass over memory.
#include <algorithm>

#include "engine/plan/formula.h"
#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Beyond this, a loop's blocks no longer fit in L1.
constexpr size_t kMaxMembers = 40;

const Shape& domain_of(const Graph& graph, NodeId id) {
  return graph[graph[id].op == Op::Sum ? graph[id].operands[0] : id].type.shape;
}

// Integers are converted one by one anyway, so a picture's interleaved channels can be parted on the way.
bool is_cheap_in_row_major_order(const View& view) {
  constexpr int64_t kMaxStride = 4;
  return view.strides.empty() || view.strides.back().bounds().max <= (is_floating(view.dtype) ? 0 : kMaxStride);
}

bool is_stretched(const View& view) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] != 1) return true;
  }
  return false;
}

class LoopGroup : public FusionGroup {
 public:
  LoopGroup(Shape domain, DType dtype) : domain_(std::move(domain)), dtype_(dtype) {}

  const Shape& domain() const { return domain_; }
  DType dtype() const { return dtype_; }

  void close(Lowering& lowering) override {
    const Graph& graph = lowering.graph();
    std::ranges::sort(members);
    const std::vector<NodeId> results = needed_members(lowering);
    Translation translation = translate(graph, members, results);
    translation.formula.dtype = dtype_;
    Step step{.operators = operators(graph), .origin = graph[members.back()].origin};
    for (NodeId id : translation.inputs) step.reads.push_back(broadcasted(lowering.view(id), domain_));
    // A stretched operand has the layout of a sum, which may be written before the operand's last use.
    for (int index = 0; index < std::ssize(step.reads); ++index) {
      if (!is_stretched(step.reads[index])) step.overwritable.push_back(index);
    }
    const Sizes order = choose_order(lowering, step.reads, results);
    for (NodeId id : results) {
      const auto place =
          ends_formula(graph, graph[id]) ? std::nullopt : lowering.concatenations().claim_place(lowering, id, order);
      const View result = place ? *place : lowering.allocate(graph[id].type, order);
      lowering.define(id, result);
      step.writes.push_back(broadcasted(result, domain_));
    }
    for (std::vector<View>* views : {&step.reads, &step.writes}) {
      for (View& view : *views) view = permuted(view, order);
    }

    step.work = LoopStep{std::move(translation.formula)};
    lowering.emit(std::move(step));
  }

 private:
  std::vector<NodeId> needed_members(const Lowering& lowering) const {
    std::map<NodeId, int> inner_uses;
    for (NodeId id : members) {
      for (NodeId operand : lowering.graph()[id].operands) ++inner_uses[operand];
    }
    std::vector<NodeId> needed;
    std::ranges::copy_if(members, std::back_inserter(needed),
                         [&](NodeId id) { return lowering.uses(id) > inner_uses[id]; });
    return needed;
  }

  std::string operators(const Graph& graph) const {
    constexpr size_t kMostNamed = 5;
    std::vector<std::string> names;
    for (size_t i = 0; i < std::min(members.size(), kMostNamed); ++i) names.push_back(to_text(graph[members[i]].op));
    if (members.size() > kMostNamed) names.push_back(message("{} more", members.size() - kMostNamed));
    return join(names, "+");
  }

  // The order of the state it computes, else the one that most of its full-sized operands have.
  Sizes choose_order(const Lowering& lowering, const std::vector<View>& reads,
                     const std::vector<NodeId>& results) const {
    for (NodeId id : results) {
      const StateSlot* slot = lowering.stored_to(id);
      if (slot != nullptr && slot->type.shape == domain_) return slot->order;
    }
    const auto is_output = [&](NodeId id) { return std::ranges::count(lowering.graph().outputs, id) > 0; };
    if (std::ranges::any_of(results, is_output) && std::ranges::all_of(reads, is_cheap_in_row_major_order))
      return row_major(domain_.size());
    std::vector<Sizes> orders;
    for (const View& view : reads) {
      if (!is_stretched(view)) orders.push_back(lowering.order_of(view));
    }
    if (orders.empty()) return row_major(domain_.size());
    return *std::ranges::max_element(orders, {}, [&](const Sizes& order) { return std::ranges::count(orders, order); });
  }

  Shape domain_;
  DType dtype_;
};

std::shared_ptr<LoopGroup> as_loop_over(const std::shared_ptr<FusionGroup>& step, const Shape& domain,
                                        std::optional<DType> dtype) {
  auto loop = std::dynamic_pointer_cast<LoopGroup>(step);
  return loop && loop->domain() == domain && loop->dtype() == dtype.value_or(loop->dtype()) &&
                 loop->members.size() < kMaxMembers
             ? loop
             : nullptr;
}

// Logic with no loop to join is quicker on bytes than as floats, unless it is too small to be worth a step.
bool suits_bytes(const Lowering& lowering, const Node& node) {
  constexpr double kMinBytes = 1024;
  const bool is_logic = node.op == Op::Not || node.op == Op::And || node.op == Op::Or || node.op == Op::Xor;
  return is_logic && product(node.type.shape).bounds().max >= kMinBytes &&
         std::ranges::none_of(node.operands, [&](NodeId operand) { return lowering.group_of(operand) != nullptr; });
}

}  // namespace

bool lower_pointwise(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  if (!fits_formula(graph, graph[id], lowering.support()) || suits_bytes(lowering, graph[id])) return false;
  const Shape& domain = domain_of(graph, id);
  std::optional<DType> dtype = formula_dtype(graph, graph[id]);
  for (NodeId operand : graph[id].operands) {
    const auto step = lowering.group_of(operand);
    if (!step) continue;
    const auto loop = as_loop_over(step, domain, dtype);
    if (loop && !ends_formula(graph, graph[operand])) {
      dtype = loop->dtype();
    } else {
      lowering.close(step);
    }
  }
  // Open loops depend only on finished values, so any two over one shape can become one.
  std::shared_ptr<FusionGroup> loop;
  for (NodeId operand : graph[id].operands) {
    const auto other = lowering.group_of(operand);
    if (!loop) loop = other;
    if (!other || other == loop) continue;
    for (NodeId member : other->members) lowering.hold(member, loop);
  }
  // Failing that, a loop that reads the same large operand saves reading it twice.
  for (NodeId operand : graph[id].operands) {
    if (!loop && graph[operand].type.shape == domain && !domain.empty())
      loop = as_loop_over(lowering.open_reader_of(operand), domain, dtype);
  }
  lowering.hold(id, loop ? loop : std::make_shared<LoopGroup>(domain, dtype.value_or(DType::Float32)));
  return true;
}

}  // namespace kiln::engine
