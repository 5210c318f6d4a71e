#include "api/classifier.h"

#include <algorithm>

#include "formats/json.h"
#include "ir/builder.h"

namespace kiln::detail {
namespace {

constexpr int64_t kIgnoredLabel = -100;  // as in PyTorch

Value cross_entropy(Value scores, Value target) {
  const Value counted = not_equal(target, Dim(kIgnoredLabel));
  const Value labels = check_index(where(counted, target, 0), scores.size(1), false, "class label");
  const Value losses = where(counted, -gather(along(Op::LogSoftmax, scores, 1), labels, 1), 0);
  const DType wide = std::max(scores.dtype(), DType::Float32);
  return cast(reshape(sum(cast(losses, wide), {0}) / sum(cast(counted, wide), {0}), {}), scores.dtype());
}

std::string structure_with_labels(const Method& classifier, const std::string& name) {
  Json structure = parse_json(classifier.structure);
  Json& arguments = structure.at("arguments");
  int64_t position = 0;
  for (const Json& argument : items_of(arguments)) {
    if (!argument.at("position").is_null()) position = std::max(position, argument.at("position").get<int64_t>() + 1);
  }
  arguments.push_back({{"name", name}, {"position", position}, {"tree", {{"tensor", classifier.input_names.size()}}}});
  structure["result"] = {{"type", "builtins.tuple"}, {"items", Json::array({{{"tensor", 0}}, {{"tensor", 1}}})}};
  return write_json(structure);
}

}  // namespace

bool is_classifier(const Method& method) {
  if (method.graph.outputs.empty()) return false;
  const Type& first = method.graph[method.graph.outputs[0]].type;
  return is_floating(first.dtype) && first.rank() == 2 && first.shape[1] != 1;
}

Method with_cross_entropy(Method classifier, bool predicts) {
  require<InputError>(is_classifier(classifier),
                      "Cross-entropy needs a model whose first result is [batch, classes] floating-point scores.");
  std::string name = "target";
  while (std::ranges::count(classifier.input_names, name) > 0) name.insert(0, "loss_");
  classifier.structure = structure_with_labels(classifier, name);
  classifier.input_names.push_back(name);
  classifier.output_names = {"loss", predicts ? "prediction" : "scores"};

  Graph& graph = classifier.graph;
  graph.origin = std::make_shared<const Origin>();
  const Value scores(graph, graph.outputs[0]);
  const Value target = unsqueeze(graph.add_input({DType::Int64, {scores.size(0)}}), 1);
  graph.outputs = {cross_entropy(scores, target).id(),
                   (predicts ? squeeze(along(Op::ArgMax, scores, 1), {1}) : scores).id()};
  return classifier;
}

}  // namespace kiln::detail
