#include "import/pt2/exported.h"

#include <algorithm>

#include "core/elements.h"
#include "import/aten/complex.h"
#include "import/nodes.h"
#include "import/pt2/layouts.h"
#include "import/pt2/paths.h"
#include "import/pt2/weights.h"
#include "import/schema.h"
#include "import/structure.h"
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
  /// With `like`, the program is another path through that graph's method, and takes over its inputs and symbols.
  MethodImporter(const ExportedSource& source, const Json& program, WeightTable& weights,
                 std::set<std::string>& complex_weights, const Graph* like)
      : source_(source),
        like_(like),
        program_(program),
        graph_module_(program.at("graph_module")),
        weights_(weights),
        complex_weights_(complex_weights),
        symbols_{.ranges = &program.at("range_constraints")},
        scope_(context_, symbols_, graph_module_.at("graph"), {}) {}

  Method run(MissingOperators& missing) {
    method_.name = source_.method;
    if (like_ != nullptr) context_.graph.symbols = like_->symbols;
    Json structure;
    find_trained();
    structure["arguments"] = read_inputs();
    define_numbers();
    import_nodes(scope_, missing);
    missing.report();
    read_guards();
    context_.graph.origin = std::make_shared<const Origin>();
    structure["result"] = read_outputs();
    record_writes();
    structure["layouts"] = required_layouts(scope_.json(), input_arguments_);
    method_.structure = write_json(structure);
    method_.graph = remove_dead_nodes(context_.graph);
    return std::move(method_);
  }

 private:
  struct Held {
    Value initial;
    TensorRef tensor;
  };

  Symbol symbol_for(const std::string& name) const {
    const Json range = program_.at("range_constraints").value(name, Json::object());
    Symbol symbol{source_.symbol_names.contains(name) ? source_.symbol_names.at(name) : name};
    while (std::ranges::count(context_.graph.symbols, symbol.name, &Symbol::name) > 0) symbol.name += '_';
    if (range.value("min_val", Json()).is_number())
      symbol.min = std::max<int64_t>(range.at("min_val").get<int64_t>(), 0);
    if (range.value("max_val", Json()).is_number()) symbol.max = range.at("max_val");
    if (symbol.min == 2) symbol.min = 1;  // tracing assumes 2 or more, and PyTorch then admits 1
    symbol.min = std::max(symbol.min, program_.value("kiln_least_sizes", Json::object()).value(name, int64_t{0}));
    require(symbol.min <= symbol.max, "the size {} has no values", name);
    return symbol;
  }

  void declare_symbol(const std::string& name) {
    if (symbols_.known.contains(name)) return;
    const Symbol symbol = symbol_for(name);
    symbols_.known[name] = Dim::symbol(static_cast<int>(context_.graph.symbols.size()), symbol);
    context_.graph.symbols.push_back(symbol);
  }

  Type declared_type(const Json& argument) {
    for (const Json& size : items_of(scope_.metadata_of(argument).at("sizes"))) {
      if (tag_of(size) != "as_expr") continue;
      parse_dim(content_of(size).at("expr_str").get<std::string>(), [&](const std::string& name) {
        declare_symbol(name);
        return symbols_.known.at(name);
      });
    }
    return scope_.type_of(argument);
  }

  // Whatever more this path needs of the sizes becomes a guard.
  Type adopted_type(const Json& argument) {
    const Type& type = (*like_)[like_->inputs().at(inputs_.size())].type;
    const Json& sizes = scope_.metadata_of(argument).at("sizes");
    for (int axis = 0; axis < type.rank(); ++axis) {
      const Dim& size = type.shape[axis];
      if (const std::optional<std::string> name = scope_.new_symbol(sizes.at(axis))) {
        const Symbol range = symbol_for(*name);
        symbols_.known[*name] = size;
        scope_.require_on_call(is_less(range.min - 1, size));
        if (range.max != kUnbounded) scope_.require_on_call(is_less(size, range.max + 1));
      }
      scope_.require_on_call(Dim::apply(Dim::Function::Equal, size, scope_.number(sizes.at(axis))));
    }
    return type;
  }

  Json add_input(const Json& argument, const LeafPath& path) {
    require<UnsupportedError>(!scope_.is_complex(argument),
                              "The argument '{}' is complex. Pass torch.view_as_real of it instead.", path.name);
    const Value input = context_.graph.add_input(like_ != nullptr ? adopted_type(argument) : declared_type(argument));
    inputs_.push_back({input, TensorRef(input)});
    scope_.define(argument, inputs_.back().tensor.view(reshape(input, scope_.type_of(argument).shape)));
    input_arguments_.resize(inputs_.size() - 1);
    input_arguments_.push_back(&argument);
    method_.input_names.push_back(path.name);
    input_sources_[path.source] = input;
    return {{"tensor", inputs_.size() - 1}};
  }

  Json add_number(const Json& argument, const LeafPath& path) {
    const Value input = context_.graph.add_input({DType::Int64, {}});
    inputs_.push_back({input, TensorRef(input)});
    method_.input_names.push_back(path.name);
    numbers_[path.source] = {&argument, input};
    return {{"number", inputs_.size() - 1}};
  }

  // Only once the shapes have declared their symbols, of which such a number may be one.
  void define_numbers() {
    for (const auto& [source, number] : numbers_) {
      const auto& [argument, input] = number;
      if (scope_.is_settled(*argument)) {
        const Dim size = scope_.number(*argument);
        require_true(equal(input, size),
                     message("The argument {} must equal the size {}", source.substr(2, source.size() - 3), size));
        continue;
      }
      const Json& definition =
          scope_.json().at("sym_int_values").at(content_of(content_of(*argument)).get<std::string>());
      const Symbol range = symbol_for(scope_.new_symbol(definition).value_or(""));
      require_true((input >= Dim(range.min)) & (input <= Dim(range.max)),
                   message("The argument {} must be at least {}{}", source.substr(2, source.size() - 3), range.min,
                           range.max == kUnbounded ? "" : message(" and at most {}", range.max)));
      scope_.define_number(*argument, input);
    }
  }

  // Whether a weight that takes no gradient lies in the memory of one that does. A tensor with no name of its own is
  // the parameter itself, reached through a list.
  bool is_frozen_twin(const std::string& name) const {
    return trained_.contains(source_.weights.at(name).data) && name.find("lifted_tensor_") == std::string::npos;
  }

  void find_trained() {
    for (const Json& spec : items_of(graph_module_.at("signature").at("input_specs"))) {
      if (tag_of(spec) != "parameter") continue;
      const auto found = source_.weights.find(content_of(spec).at("parameter_name").get<std::string>());
      if (found != source_.weights.end() &&
          scope_.metadata_of(content_of(spec).at("arg")).at("requires_grad").get<bool>())
        trained_.insert(found->second.data);
    }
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
    TensorRef tensor = state_.at(stored).tensor;
    if (!entry.requires_grad && is_frozen_twin(name)) tensor = tensor.view(detach(tensor.read()));
    if (!scope_.is_complex(spec.at("arg"))) return scope_.define(spec.at("arg"), tensor);
    complex_weights_.insert(name);
    for (Part part : scope_.parts_of(spec.at("arg")))
      scope_.define(spec.at("arg"), tensor.view(squeeze(slice(tensor.read(), -1, static_cast<int64_t>(part), 1), {-1})),
                    part);
  }

  Json read_inputs() {
    std::vector<const Json*> arguments;
    for (const Json& spec : items_of(graph_module_.at("signature").at("input_specs"))) {
      const std::string& kind = tag_of(spec);
      if (kind == "token") continue;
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
      if (tag_of(argument) == "as_sym_int") return add_number(argument, path);
      return tag_of(argument) == "as_tensor" ? add_input(content_of(argument), path) : fixed_value(argument);
    });
  }

  // `name` is like "L['x'].size()[2]".
  Dim size_named(const std::string& name) {
    if (numbers_.contains(name)) return scope_.number(*numbers_.at(name).first);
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
      scope_.require_on_call(parse_dim(code, [&](const std::string& name) { return size_named(name); }));
    }
    std::set<std::string> seen{"1"};
    std::erase_if(guards, [&](const Dim& guard) { return !seen.insert(to_text(guard)).second; });
  }

  // A complex tensor leaves as pairs of reals.
  Value contents_of(const Json& tensor) {
    if (!scope_.is_complex(tensor)) return scope_.tensor(tensor).read();
    return aten::as_pairs({scope_.tensor(tensor).read(), scope_.tensor(tensor, Part::Imaginary).read()});
  }

  Json add_output(const Json& argument, const LeafPath& path) {
    const std::string& tag = tag_of(argument);
    if (tag != "as_tensor" && !tag.starts_with("as_sym_")) return fixed_value(argument);
    const bool is_complex = tag == "as_tensor" && scope_.is_complex(content_of(argument));
    context_.graph.outputs.push_back(
        (tag == "as_tensor" ? contents_of(content_of(argument)) : scope_.number_as_value(argument)).id());
    const bool is_named = !path.name.empty() && std::isdigit(static_cast<unsigned char>(path.name[0])) == 0;
    method_.output_names.push_back(is_named ? path.name : "output" + (path.name.empty() ? "" : "." + path.name));
    return {{is_complex ? "complex" : (tag == "as_tensor" ? "tensor" : "number"), context_.graph.outputs.size() - 1}};
  }

  // A graph that was already made functional lists its writes as extra outputs.
  Json read_outputs() {
    std::vector<const Json*> results;
    std::vector<std::pair<TensorRef*, Value>> writes;
    for (const Json& spec : items_of(graph_module_.at("signature").at("output_specs"))) {
      const std::string& kind = tag_of(spec);
      const Json& content = content_of(spec);
      if (kind == "token") continue;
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
          contents_of(content.at("arg")));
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
  const Graph* like_;
  const Json& program_;
  const Json& graph_module_;
  WeightTable& weights_;
  std::set<std::string>& complex_weights_;
  GraphContext context_;
  SymbolTable symbols_;
  Scope scope_;
  Method method_;
  std::vector<Held> inputs_;
  std::vector<const Json*> input_arguments_;
  std::map<std::string, Value> input_sources_;
  /// The arguments that are dynamic ints, by the same kind of name.
  std::map<std::string, std::pair<const Json*, Value>> numbers_;
  std::map<std::string, Held> state_;
  std::map<std::string, std::string> state_names_;
  std::set<const std::byte*> trained_;
};

// Each path names its weights as it likes, so the source keeps them apart by a prefix.
ExportedSource source_of_path(const ExportedSource& source, const Json& path) {
  ExportedSource own{source.method, "", {}, source.symbol_names, source.positional_parameters};
  const auto prefix = path.value("kiln_weight_prefix", "");
  for (const auto& [name, weight] : source.weights) {
    if (name.starts_with(prefix)) own.weights[name.substr(prefix.size())] = weight;
  }
  return own;
}

Method import_paths(const ExportedSource& source, const Json& program, WeightTable& weights,
                    std::set<std::string>& complex_weights) {
  const auto import_one = [&](const Json& path, const Graph* like) {
    MissingOperators missing;
    return MethodImporter(source_of_path(source, path), path, weights, complex_weights, like).run(missing);
  };
  const auto for_all_sizes = [&](const Json& first, const Graph* like) {
    Method method = import_one(first, like);
    for (const Json& path : first.value("kiln_other_sizes", Json::array())) {
      try {
        method = with_path_for_other_sizes(method, import_one(path, &method.graph));
      } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): the guards then refuse those sizes
      }
    }
    return method;
  };
  Method method = for_all_sizes(program, nullptr);
  if (!program.contains("kiln_first_call")) return method;
  const Json& first_call = program.at("kiln_first_call");
  return with_path_for_first_call(method, for_all_sizes(first_call, &method.graph), first_call.at("kiln_initializes"));
}

Module import_methods(const std::vector<ExportedSource>& sources, int64_t seed) {
  Module module;
  WeightTable weights(module.state);
  std::set<std::string> complex_weights;
  for (const ExportedSource& source : sources) {
    const Json program = parse_json(source.json);
    check_schema_version(program, false);
    module.methods.push_back(import_paths(source, program, weights, complex_weights));
    if (program.contains("kiln_first_call"))
      module.state[kIsInitialized].value = tensor_of<int64_t>(DType::Bool, {}, {0});
  }
  if (!complex_weights.empty()) module.metadata["kiln:complex"] = write_json(complex_weights);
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
