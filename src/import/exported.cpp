#include "import/exported.h"

#include <algorithm>

#include "core/elements.h"
#include "import/nodes.h"
#include "import/schema.h"
#include "import/structure.h"
#include "import/weights.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"

namespace kiln {
namespace {

// A Python value that was fixed at capture.
Json fixed_value(const Json& argument) {
  const std::string& tag = tag_of(argument);
  if (tag == "as_none") return {{"value", nullptr}};
  if (tag == "as_float") return {{"real", content_of(argument)}};
  require<UnsupportedError>(tag == "as_int" || tag == "as_bool" || tag == "as_string",
                            "An argument or result of the kind '{}' is not supported. Pass a 0-d tensor instead.", tag);
  return {{"value", content_of(argument)}};
}

class MethodImporter {
 public:
  MethodImporter(const ExportedSource& source, const Json& program, WeightTable& weights)
      : source_(source),
        program_(program),
        graph_module_(program.at("graph_module")),
        weights_(weights),
        scope_(context_, graph_module_.at("graph"), true) {}

  Method run(Refusals& refusals) {
    method_.name = source_.method;
    Json structure;
    structure["arguments"] = read_inputs();
    import_nodes(scope_, refusals);
    refusals.report();
    read_guards();
    context_.graph.origin = std::make_shared<const Origin>();
    structure["result"] = read_outputs();
    record_writes();
    method_.structure = write_json(structure);
    method_.graph = remove_dead_nodes(context_.graph);
    return std::move(method_);
  }

 private:
  struct Held {
    Value initial;
    TensorRef tensor;
  };

  void declare_symbol(const std::string& name) {
    if (context_.symbols.contains(name)) return;
    const Json range = program_.at("range_constraints").value(name, Json::object());
    Symbol symbol{source_.symbol_names.contains(name) ? source_.symbol_names.at(name) : name};
    while (std::ranges::count(context_.graph.symbols, symbol.name, &Symbol::name) > 0) symbol.name += "_";
    if (range.value("min_val", Json()).is_number())
      symbol.min = std::max<int64_t>(range.at("min_val").get<int64_t>(), 0);
    if (range.value("max_val", Json()).is_number()) symbol.max = range.at("max_val");
    if (symbol.min == 2) symbol.min = 1;  // tracing assumes 2 or more, and PyTorch then admits 1
    require(symbol.min <= symbol.max, "the size {} has no values", name);
    context_.symbols[name] = Dim::symbol(static_cast<int>(context_.graph.symbols.size()), symbol);
    context_.graph.symbols.push_back(symbol);
  }

  Json add_input(const Json& argument, const LeafPath& path) {
    for (const Json& size : items_of(scope_.metadata_of(argument).at("sizes"))) {
      if (tag_of(size) != "as_expr") continue;
      parse_dim(content_of(size).at("expr_str").get<std::string>(), [&](const std::string& name) {
        declare_symbol(name);
        return context_.symbols.at(name);
      });
    }
    const Value input = context_.graph.add_input(scope_.type_of(argument));
    inputs_.push_back({input, TensorRef(input)});
    scope_.define(argument, inputs_.back().tensor);
    method_.input_names.push_back(path.name);
    input_sources_[path.source] = input;
    return {{"tensor", inputs_.size() - 1}};
  }

  void add_weight(const std::string& kind, const Json& spec) {
    const auto name = spec.at(kind + "_name").get<std::string>();
    const auto found = source_.weights.find(name);
    require(found != source_.weights.end(), "the weight '{}' is missing", name);
    StateEntry entry{.is_parameter = kind == "parameter"};
    entry.requires_grad = entry.is_parameter && scope_.metadata_of(spec.at("arg")).at("requires_grad").get<bool>();
    if (entry.is_parameter || spec.value("persistent", false)) entry.keys = {name};
    const std::string stored = weights_.add(name, found->second, entry);
    state_names_[name] = stored;
    if (!state_.contains(stored)) {
      const Value value = context_.graph.read_state(stored, {found->second.dtype, to_shape(found->second.shape)});
      state_.emplace(stored, Held{value, TensorRef(value)});
    }
    scope_.define(spec.at("arg"), state_.at(stored).tensor);
  }

  Json read_inputs() {
    std::vector<const Json*> arguments;
    for (const Json& spec : items_of(graph_module_.at("signature").at("input_specs"))) {
      const std::string& kind = tag_of(spec);
      if (kind == "user_input" || kind == "constant_input") {
        arguments.push_back(&content_of(spec).at(kind == "user_input" ? "arg" : "value"));
        continue;
      }
      require<UnsupportedError>(kind == "parameter" || kind == "buffer" || kind == "tensor_constant",
                                "The model has an input of the kind '{}', which is not supported.", kind);
      add_weight(kind, content_of(spec));
    }
    size_t next = 0;
    return read_argument_structure(graph_module_, source_.positional_parameters, [&](const LeafPath& path) {
      const Json& argument = *arguments.at(next++);
      return tag_of(argument) == "as_tensor" ? add_input(content_of(argument), path) : fixed_value(argument);
    });
  }

  // `name` is like "L['x'].size()[2]".
  Dim size_named(const std::string& name) const {
    constexpr std::string_view kSize = ".size()[";
    const size_t split = name.rfind(kSize);
    std::string source = name.substr(0, split);
    // A parameter such as *args is recorded one item at a time, as args_0, args_1, ...
    if (const size_t close = source.find("']["); !input_sources_.contains(source) && close != std::string::npos) {
      const size_t end = std::min(source.find(']', close + 2), source.size() - 1);
      const std::string key = source.substr(close + 3, end - close - 3);
      source = (key.starts_with('\'') ? "L[" + key : source.substr(0, close) + "_" + key + "'") + source.substr(end);
    }
    require<UnsupportedError>(split != std::string::npos && input_sources_.contains(source),
                              "The model was captured under a condition on {}, which Kiln cannot check.", name);
    return input_sources_.at(source).size(std::stoi(name.substr(split + kSize.size())));
  }

  void read_guards() {
    std::vector<Dim>& guards = context_.graph.guards;
    for (const std::string& code : program_.value("guards_code", std::vector<std::string>())) {
      // Kiln reads any layout alike.
      if (code.find(".stride()") != std::string::npos || code.find(".storage_offset()") != std::string::npos) continue;
      guards.push_back(parse_dim(code, [&](const std::string& name) { return size_named(name); }));
    }
    std::set<std::string> seen{"1"};
    std::erase_if(guards, [&](const Dim& guard) { return !seen.insert(to_text(guard)).second; });
  }

  Json add_output(const Json& argument, const LeafPath& path) {
    const std::string& tag = tag_of(argument);
    if (tag != "as_tensor" && !tag.starts_with("as_sym_")) return fixed_value(argument);
    const DType dtype = tag == "as_sym_int" ? DType::Int64 : (tag == "as_sym_bool" ? DType::Bool : DType::Float64);
    const Value value = tag == "as_tensor" ? scope_.tensor(content_of(argument)).read()
                                           : scalar(context_.graph, dtype, scope_.number(argument));
    context_.graph.outputs.push_back(value.id());
    const bool is_named = !path.name.empty() && std::isdigit(static_cast<unsigned char>(path.name[0])) == 0;
    method_.output_names.push_back(is_named ? path.name : "output" + (path.name.empty() ? "" : "." + path.name));
    return {{tag == "as_tensor" ? "tensor" : "number", context_.graph.outputs.size() - 1}};
  }

  // A graph that was already made functional lists its writes as extra outputs.
  Json read_outputs() {
    std::vector<const Json*> results;
    std::vector<std::pair<TensorRef*, Value>> writes;
    for (const Json& spec : items_of(graph_module_.at("signature").at("output_specs"))) {
      const std::string& kind = tag_of(spec);
      const Json& content = content_of(spec);
      if (kind == "user_output") {
        results.push_back(&content.at("arg"));
        continue;
      }
      require<UnsupportedError>(kind.ends_with("_mutation"),
                                "The program has an output of the kind '{}'. Export the plain "
                                "forward pass: Kiln derives gradients itself.",
                                kind);
      const Json& name = content.at(kind.substr(0, kind.rfind('_')) + "_name");
      writes.emplace_back(
          kind == "user_input_mutation" ? &scope_.tensor({{"name", name}}) : &state_.at(state_names_.at(name)).tensor,
          scope_.tensor(content.at("arg")).read());
    }
    size_t next = 0;
    Json structure = read_result_structure(graph_module_,
                                           [&](const LeafPath& path) { return add_output(*results.at(next++), path); });
    for (const auto& [target, value] : writes) target->write(value, false);
    return structure;
  }

  void record_writes() {
    Graph& graph = context_.graph;
    for (auto& [name, held] : state_) {
      if (held.tensor.read().id() != held.initial.id()) graph.state_writes[name] = held.tensor.read().id();
    }
    for (int index = 0; index < std::ssize(inputs_); ++index) {
      Held& held = inputs_[index];
      if (held.tensor.read().id() != held.initial.id()) graph.input_writes[index] = held.tensor.read().id();
    }
    if (!context_.random_state) return;
    graph.state_writes[kRandomState] = (*context_.random_state + iota(graph, 2)).id();
  }

  const ExportedSource& source_;
  const Json& program_;
  const Json& graph_module_;
  WeightTable& weights_;
  MethodContext context_;
  Scope scope_;
  Method method_;
  std::vector<Held> inputs_;
  std::map<std::string, Value> input_sources_;
  std::map<std::string, Held> state_;
  std::map<std::string, std::string> state_names_;
};

Module import_methods(const std::vector<ExportedSource>& sources, int64_t seed) {
  Module module;
  WeightTable weights(module.state);
  for (const ExportedSource& source : sources) {
    const Json program = parse_json(source.json);
    check_schema_version(program);
    Refusals refusals;
    module.methods.push_back(MethodImporter(source, program, weights).run(refusals));
  }
  for (const Method& method : module.methods) {
    for (const auto& [name, id] : method.graph.state_writes) weights.require_own_memory(name);
    if (!method.graph.state_writes.contains(kRandomState)) continue;
    module.state[kRandomState].value = tensor_of<int64_t>(DType::Int64, {2}, {seed, 0});
  }
  verify(module);
  return module;
}

}  // namespace

Module import_exported(const std::vector<ExportedSource>& sources, int64_t seed) {
  try {
    return import_methods(sources, seed);
  } catch (const UnsupportedError&) {
    throw;
  } catch (const AlreadyRefused&) {
    fail<CaptureError>("The exported graph is malformed: it uses a value that it never defines.");
  } catch (const std::exception& error) {
    fail<CaptureError>("The exported graph is malformed: {}", error.what());
  }
}

}  // namespace kiln
