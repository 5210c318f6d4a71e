#include "formats/upgrade.h"

#include <algorithm>

#include "core/format.h"
#include "formats/json.h"
#include "ir/builder.h"
#include "ir/quantized.h"

// The names are spelled out here, since they are those of one version and must not follow later changes.
namespace kiln {
namespace {

// Version 1 counted a checkpoint's updates for each group, and version 2 counts them for each parameter.
void count_steps_by_parameter(Module& module) {
  if (!module.metadata.contains("kiln:training")) return;
  const Json groups = parse_json(module.metadata.at("kiln:training")).at("groups");
  State& state = module.state;
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto count = state.extract(message("kiln:updates:{}", group));
    if (count.empty()) continue;
    const auto members = groups.at(group).at("parameters").get<std::vector<std::string>>();
    const auto is_member = [&](const std::string& key) { return std::ranges::count(members, key) > 0; };
    for (const auto& [name, entry] : State(state)) {
      const bool has_moments = state.contains("kiln:exp_avg:" + name) || state.contains("kiln:momentum_buffer:" + name);
      const bool belongs =
          (groups.size() == 1 && members.empty()) || is_member(name) || std::ranges::any_of(entry.keys, is_member);
      if (has_moments && belongs) state["kiln:step:" + name] = count.mapped();
    }
  }
}

}  // namespace

void upgrade(Module& module, uint32_t version) {
  if (version < 2) count_steps_by_parameter(module);
}

// Version 1 had quantised layers: (x, int8 or bfloat16 weights, optional scale for each output channel, optional factor
// for each input channel; least). With factors, x times them was rounded to the 256 whole numbers from `least` up.
std::optional<Value> upgraded_node(std::string_view name, std::span<const Value> operands,
                                   const Attributes& attributes) {
  const bool is_conv = name == "quantized_conv";
  if (!is_conv && name != "quantized_matmul") return std::nullopt;
  require(operands.size() >= 2 && operands.size() <= 4, "{} has {} operands", name, operands.size());
  const auto row = [&](size_t index) {
    require(operands[index].op() == Op::Constant && operands[index].dtype() == DType::Float32, "{} has a wrong scale",
            name);
    return operands[index].attributes().tensor("value");
  };
  Value x = operands[0];
  const Value numbers =
      is_conv ? operands[1] : (operands[1].op() == Op::Permute ? operands[1].operand(0) : transpose(operands[1]));
  std::optional<Value> scales;
  if (operands.size() > 2) {
    Sizes shape(numbers.rank(), 1);
    shape.at(0) = row(2).size();
    scales = constant(x.graph(), row(2).reshaped(shape));
    if (operands.size() > 3) {
      const int64_t least = attributes.integer("least");
      require(least >= -255 && least <= 0, "{} rounds to numbers from {}", name, least);
      std::tie(x, scales) = rounded_to_bytes(x, row(3), x.axis(is_conv ? 1 : -1), -least, row(2).reshaped(shape));
    }
  }
  const Value weights = dequantize(numbers, format_of(numbers.dtype()), scales);
  return is_conv ? x.graph().add(Op::Conv, {x, weights}, attributes.without("least")) : matmul(x, transpose(weights));
}

}  // namespace kiln
