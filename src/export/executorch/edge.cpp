#include "export/executorch/edge.h"

#include <algorithm>

#include "formats/executorch/kernels.h"
#include "formats/executorch/listing.h"

namespace kiln::executorch {
namespace {

std::string name_of(const Step& step) {
  switch (step.kind) {
    case Step::Kind::Kernel: return step.kernel;
    case Step::Kind::Xnnpack: return "xnnpack::" + to_text(step.node.kind);
    case Step::Kind::Label: return message("label {}", step.label);
    case Step::Kind::JumpUnless: return message("jump to label {} unless", step.label);
  }
  return {};
}

bool suits_xnnpack(const pte::TensorValue* tensor) {
  return tensor != nullptr && tensor->sizes.size() <= xnn::kMaxRank &&
         (tensor->dtype == DType::Float32 || tensor->dtype == DType::Float16);
}

void check_operator(const EdgeMethod& method, const Step& step) {
  if (step.kind == Step::Kind::Kernel) {
    const std::optional<pte::Kernel> kernel = pte::kernel_named(step.kernel);
    require(kernel.has_value(), "the runtime has no such kernel");
    require(step.arguments.size() == kernel->stack_size(), "it has {} arguments", step.arguments.size());
  } else if (step.kind == Step::Kind::Xnnpack) {
    const auto suits = [&](Slot slot) {
      return suits_xnnpack(method.tensor(slot)) || method.quantizations.contains(method.owner_of(slot));
    };
    require(std::ranges::all_of(step.arguments, suits) && std::ranges::all_of(step.results, suits),
            "XNNPACK cannot hold one of its tensors");
  }
}

}  // namespace

std::vector<Slot> EdgeMethod::reads_of(const Step& step) const {
  std::vector<Slot> reads = pte::with_items(values, step.arguments);
  std::erase_if(reads, [&](Slot slot) { return std::ranges::count(step.results, slot) > 0; });
  return reads;
}

std::string to_text(const EdgeMethod& method) {
  std::string text = message("inputs: {}\n", pte::describe(method.values, method.inputs));
  for (const auto& [slot, view] : method.views) {
    text += message("{} is a view of %{}\n", pte::describe(method.values, {slot}), view.source);
  }
  for (const Step& step : method.steps) {
    text += message("{}({})", name_of(step), pte::describe(method.values, step.arguments));
    if (step.kind == Step::Kind::Xnnpack) text += " -> " + pte::describe(method.values, step.results);
    text += step.origin->module.empty() ? "\n" : "  # " + step.origin->module + "\n";
  }
  return text + message("outputs: {}\n", pte::describe(method.values, method.outputs));
}

void check(const EdgeMethod& method) {
  std::set<Slot> written(method.inputs.begin(), method.inputs.end());
  const auto exists = [&](Slot slot) {
    const pte::TensorValue* tensor = method.tensor(method.owner_of(slot));
    return tensor == nullptr || tensor->data.defined() || tensor->place || written.contains(method.owner_of(slot));
  };
  for (const Step& step : method.steps) {
    try {
      check_operator(method, step);
      require(std::ranges::all_of(method.reads_of(step), exists), "it reads a tensor that nothing has written");
    } catch (const Error& error) {
      fail("Kiln made an invalid edge operator, {}, {}: {}.", name_of(step), *step.origin, error.what());
    }
    written.insert(step.results.begin(), step.results.end());
  }
  require(std::ranges::all_of(method.outputs, exists), "Kiln made a method that leaves a result unwritten.");
}

}  // namespace kiln::executorch
