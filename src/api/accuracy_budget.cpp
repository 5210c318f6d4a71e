#include "api/accuracy_budget.h"

#include <algorithm>

#include "api/precision_error.h"
#include "api/program_parts.h"
#include "core/elements.h"
#include "core/interrupt.h"
#include "ir/builder.h"
#include "passes/branches.h"

namespace kiln::detail {
namespace {

constexpr size_t kHeldOutShare = 4;
// Enough to rank the layers.
constexpr size_t kRankingBatches = 2;

// Layers that share weights count as one.
struct Layers {
  std::vector<LayerWeights::Key> keys;
  std::vector<std::string> names;

  explicit Layers(const Graph& graph) { add_from(graph); }

  int64_t number_of(const LayerWeights& weights) const { return std::ranges::find(keys, weights.key()) - keys.begin(); }

  void add_from(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      const std::optional<LayerWeights> weights = layer_weights_of(graph, node);
      if (!weights || number_of(*weights) < std::ssize(keys)) continue;
      keys.push_back(weights->key());
      names.push_back(node.origin->module.empty() ? node.origin->source : node.origin->module);
    }
    for (const Subgraph& side : sides_of_branches(graph)) add_from(*side);
  }
};

// Every layer is there twice, and a last input says whose narrow result counts. `moved` gets the layers' ranges.
Graph switched(const Graph& given, const Layers& layers, const Calibration& calibration, Calibration& moved) {
  std::map<Subgraph, Subgraph> sides;
  for (const Subgraph& side : sides_of_branches(given))
    sides[side] = std::make_shared<const Graph>(switched(*side, layers, {}, moved));
  Graph graph;
  graph.symbols = given.symbols;
  graph.guards = given.guards;
  std::vector<Value> inputs;
  for (NodeId id : given.inputs()) inputs.push_back(graph.add_input(given[id].type));
  const Value choice = graph.add_input({DType::Int64, {}});
  std::vector<Value> made;
  for (NodeId id = 0; id < given.size(); ++id) {
    const Node& node = given[id];
    graph.origin = node.origin;
    std::vector<Value> operands;
    for (NodeId operand : node.operands) operands.push_back(made[operand]);
    Attributes attributes = node.attributes;
    if (node.op == Op::Cond) {
      operands.push_back(choice);
      for (const char* name : {"then", "else"}) attributes = attributes.with(name, sides.at(attributes.subgraph(name)));
    }
    made.push_back(node.op == Op::Input ? inputs.at(attributes.integer("index"))
                                        : graph.add(node.op, operands, attributes));
    const std::optional<LayerWeights> weights = layer_weights_of(given, node);
    if (!weights) continue;
    if (calibration.layers.contains(id)) moved.layers[made[id].id()] = calibration.layers.at(id);
    const Value wide = graph.add(node.op, operands, attributes.with("exact", flag(true)));
    made[id] = where(equal(choice, Dim(layers.number_of(*weights))), made[id], wide);
  }
  for (NodeId id : given.outputs) graph.outputs.push_back(made[id].id());
  for (const auto& [name, id] : given.state_writes) graph.state_writes[name] = made[id].id();
  return graph;
}

// One program for all trials.
Program with_switches(Module module, const Layers& layers, const Calibration& calibration, Format format,
                      const Program& original) {
  Method& method = module.methods[calibration.method];
  method.input_names.emplace_back("narrow layer");
  Calibration moved{calibration.method};
  method.graph = switched(method.graph, layers, calibration, moved);
  quantize(module, format, moved, ThreadPool(original.threads()));
  return make_program(std::move(module), original.options());
}

// The error that each layer makes alone.
std::vector<double> sensitivities(const Program& switched, size_t count, const std::string& method,
                                  std::span<const Batch> batches) {
  const auto results_with = [&](int64_t narrow) {
    Trial trial(switched, method);
    std::vector<std::vector<Tensor>> results;
    for (Batch batch : batches) {
      stop_if_asked();
      batch.push_back(tensor_of<int64_t>(DType::Int64, {}, {narrow}));
      results.push_back(trial.run(batch));
    }
    return results;
  };
  const auto expected = results_with(-1);
  std::vector<double> errors;
  for (size_t layer = 0; layer < count; ++layer) {
    const auto got = results_with(static_cast<int64_t>(layer));
    ErrorMeter meter;
    for (size_t i = 0; i < got.size(); ++i) meter.add(got[i], expected[i]);
    errors.push_back(meter.error().rms);
  }
  return errors;
}

// Takes a layer out of a format, and with it the error that it makes there.
struct Widening {
  size_t layer;
  Format to;
  double error;
};

std::vector<Widening> ranked_widenings(const Program& program, const Module& module, const Layers& layers,
                                       const Calibration& calibration, const PrecisionOptions& options,
                                       const std::vector<Batch>& batches) {
  std::vector<Widening> steps;
  for (Format from = format_of(options.precision); from != Format::Float32;) {
    const Format to = info(from).bits < 8 ? Format::Int8 : Format::Float32;
    const std::vector<double> errors =
        sensitivities(with_switches(module, layers, calibration, from, program), layers.keys.size(), options.method,
                      std::span(batches).first(std::min(batches.size(), kRankingBatches)));
    for (size_t layer = 0; layer < errors.size(); ++layer) steps.push_back({layer, to, errors[layer]});
    from = to;
  }
  std::ranges::stable_sort(steps, std::greater(), &Widening::error);
  return steps;
}

// Of the layers that the first `count` steps widen, in the order of the steps.
std::vector<Widening> widest_after(const std::vector<Widening>& steps, size_t count) {
  std::vector<Widening> widest;
  for (const Widening& step : std::span(steps).first(count)) {
    const auto known = std::ranges::find(widest, step.layer, &Widening::layer);
    if (known == widest.end()) {
      widest.push_back(step);
    } else if (info(step.to).bits > info(known->to).bits) {
      known->to = step.to;
    }
  }
  return widest;
}

}  // namespace

SplitBatches::SplitBatches(const std::vector<Batch>& batches) {
  for (size_t i = 0; i < batches.size(); ++i)
    ((batches.size() - 1 - i) % kHeldOutShare == 0 ? held_out : tuning).push_back(batches[i]);
}

Reduced within_budget(const Program& program, const Module& module, const Calibration& calibration,
                      const PrecisionOptions& options, const Reducer& reduce, std::span<const ExportFormat> formats) {
  const double budget = options.max_error.value();
  const SplitBatches batches(options.calibration);
  const Layers layers(module.methods[calibration.method].graph);
  const auto attempt = [&](const std::vector<Widening>& widenings) {
    WiderWeights wider;
    for (const Widening& each : widenings) wider[layers.keys[each.layer]] = each.to;
    Reduced reduced{reduce(wider)};
    const ErrorMeter meter = measure(reduced.module, program, options.method, batches.held_out, formats);
    require<InputError>(meter.has_seen_floats(), "max_error needs a floating-point result, and {}() has none.",
                        options.method);
    reduced.error = meter.error();
    for (const Widening& each : widenings)
      reduced.error->wider.emplace_back(layers.names[each.layer], each.to == Format::Int8 ? "int8" : "fp32");
    return reduced;
  };
  Reduced best = attempt({});
  if (best.error->rms <= budget) return best;

  const std::vector<Widening> steps = ranked_widenings(program, module, layers, calibration, options, batches.tuning);
  const auto leaves_one_narrow = [&](size_t count) {
    return std::ranges::count(widest_after(steps, count), Format::Float32, &Widening::to) < std::ssize(layers.keys);
  };
  size_t enough = steps.size();
  while (enough > 0 && !leaves_one_narrow(enough)) --enough;
  if (enough > 0) best = attempt(widest_after(steps, enough));
  require<InputError>(best.error->rms <= budget,
                      "Nothing narrower than float32 meets max_error={}: with only the least sensitive layer narrow, "
                      "the error on held-out batches is {:.3g}. Allow more, or leave the precision at fp32.",
                      budget, best.error->rms);
  for (size_t too_few = 0; enough - too_few > 1;) {
    const size_t middle = (too_few + enough) / 2;
    Reduced tried = attempt(widest_after(steps, middle));
    const bool fits = tried.error->rms <= budget;
    (fits ? enough : too_few) = middle;
    if (fits) best = std::move(tried);
  }
  return best;
}

}  // namespace kiln::detail
