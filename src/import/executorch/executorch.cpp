#include "import/executorch/executorch.h"

#include <algorithm>

#include "core/elements.h"
#include "import/executorch/calls.h"
#include "import/scope.h"
#include "import/structure.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"

namespace kiln::pte {
namespace {

void refuse_what_is_missing(const Program& program) {
  std::set<std::string> missing;
  for (const Method& method : program.methods) {
    for (const Delegate& delegate : method.delegates) {
      if (!delegate.obstacle.empty()) missing.insert(delegate.obstacle);
    }
    for (const std::string& kernel : method.kernels) {
      if (!kernel_named(kernel)) missing.insert(message("the kernel {:?}", kernel));
    }
  }
  require<UnsupportedError>(missing.empty(),
                            "Kiln runs ExecuTorch programs that are portable or use XNNPACK. This one needs:\n  {}",
                            join({missing.begin(), missing.end()}, "\n  "));
}

Json fixed_leaf(const Value& value) {
  if (const auto* real = std::get_if<double>(&value)) return {{"real", real_to_json(*real)}};
  if (const auto* whole = std::get_if<int64_t>(&value)) return {{"value", *whole}};
  if (const auto* truth = std::get_if<bool>(&value)) return {{"value", *truth}};
  if (const auto* text = std::get_if<std::string>(&value)) return {{"value", *text}};
  require<UnsupportedError>(std::holds_alternative<std::monostate>(value), "A method takes or returns a list.");
  return {{"value", nullptr}};
}

// The leaves as the file says that they nest, if it does say so, and of that many.
std::optional<Json> nested(const std::vector<Json>& leaves, const Method& method, bool are_arguments) {
  const Json signature = {{"in_spec", method.argument_nesting}, {"out_spec", method.result_nesting}};
  const Json holder = {{"module_call_graph", Json::array({{{"signature", signature}}})}};
  size_t next = 0;
  const LeafReader leaf = [&](const LeafPath& /*path*/) { return leaves.at(next++); };
  try {
    Json tree = are_arguments ? read_argument_structure(holder, {}, leaf) : read_result_structure(holder, leaf);
    return next == leaves.size() ? std::optional(tree) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

class MethodImporter {
 public:
  MethodImporter(const Method& method, State& state) : source_(method), frame_{method, context_.graph, state} {}

  kiln::Method run() {
    Machine machine(frame_);
    const Json arguments = read_inputs(machine);
    machine = run_instructions(machine);
    result_.name = source_.name;
    result_.structure = write_json({{"arguments", arguments}, {"result", read_outputs(machine)}});
    Graph& graph = context_.graph;
    machine.record_state_writes();
    for (int index = 0; index < std::ssize(inputs_); ++index) {
      const bool is_callers = !machine.tensor(inputs_[index]).place;
      if (is_callers && machine.read(inputs_[index]).id() != graph.inputs()[index]) {
        graph.input_writes[index] = machine.read(inputs_[index]).id();
      }
    }
    if (context_.random_state) graph.state_writes[kRandomState] = (*context_.random_state + iota(graph, 2)).id();
    result_.graph = remove_dead_nodes(graph);
    return std::move(result_);
  }

 private:
  // A way through the instructions, and the calls that take it.
  struct Path {
    Machine machine;
    kiln::Value taken;
  };

  // The file does not say which axes of a dynamic input vary, so any may, up to its size there.
  Json read_inputs(Machine& machine) {
    Graph& graph = context_.graph;
    std::vector<Json> leaves;
    Json flat = Json::array();
    for (const int id : source_.inputs) {
      const std::string name = message("arg{}", leaves.size());
      leaves.push_back(machine.is_tensor(id) ? Json{{"tensor", inputs_.size()}} : fixed_leaf(source_.values[id]));
      flat.push_back({{"name", name}, {"position", flat.size()}, {"tree", leaves.back()}});
      if (!machine.is_tensor(id)) continue;
      const TensorValue& tensor = machine.tensor(id);
      Shape shape = to_shape(tensor.sizes);
      for (size_t axis = 0; tensor.is_dynamic && axis < shape.size(); ++axis) {
        if (tensor.sizes[axis] <= 1) continue;
        graph.symbols.push_back({message("{}_size{}", name, axis), 0, tensor.sizes[axis]});
        shape[axis] = Dim::symbol(static_cast<int>(graph.symbols.size()) - 1, graph.symbols.back());
      }
      machine.write(id, graph.add_input({tensor.dtype, shape}));
      inputs_.push_back(id);
      result_.input_names.push_back(name);
    }
    return nested(leaves, source_, true).value_or(flat);
  }

  Json read_outputs(Machine& machine) {
    Graph& graph = context_.graph;
    std::vector<Json> leaves;
    for (const int id : source_.outputs) {
      if (!machine.is_tensor(id) && !machine.is_computed(id)) {
        leaves.push_back(fixed_leaf(source_.values[id]));
        continue;
      }
      const Value& value = source_.values[id];
      const DType dtype = std::holds_alternative<double>(value)
                              ? DType::Float64
                              : (std::holds_alternative<bool>(value) ? DType::Bool : DType::Int64);
      leaves.push_back({{machine.is_tensor(id) ? "tensor" : "number", graph.outputs.size()}});
      result_.output_names.push_back(source_.outputs.size() == 1 ? "output" : message("output.{}", leaves.size() - 1));
      graph.outputs.push_back(
          (machine.is_tensor(id) ? machine.read(id) : scalar(graph, dtype, machine.number(id))).id());
    }
    return nested(leaves, source_, false).value_or(Json{{"type", "builtins.tuple"}, {"items", leaves}});
  }

  void run_instruction(const Instruction& instruction, Machine& machine) {
    const std::vector<int>& arguments = instruction.arguments;
    if (instruction.action == Action::Kernel) {
      import_kernel({machine, *kernel_named(source_.kernels[instruction.target]), arguments}, context_);
    } else if (instruction.action == Action::Delegate) {
      import_delegate(machine, source_.delegates[instruction.target].graph, arguments);
    } else if (instruction.action == Action::Move && machine.is_tensor(arguments[0])) {
      machine.bind(arguments[1], machine.read(arguments[0]));
    } else if (instruction.action == Action::Move) {
      machine.set_number(arguments[1], machine.number(arguments[0]));
    }
  }

  kiln::Value truth_of(int id, Machine& machine) {
    if (!machine.is_tensor(id)) return scalar(context_.graph, DType::Bool, machine.number(id));
    return reshape(equal(sum(cast(~flatten(machine.read(id)), DType::Int64), {0}), 0), {});
  }

  // Every branch is computed, and where two meet, their values are chosen between.
  Machine run_instructions(const Machine& start) {
    std::optional<Path> path = Path{start, scalar(context_.graph, DType::Bool, 1.0)};
    std::multimap<int, Path> waiting;
    for (int index = 0;; ++index) {
      for (auto arrival = waiting.find(index); arrival != waiting.end(); arrival = waiting.find(index)) {
        const Path other = waiting.extract(arrival).mapped();
        if (path) path->machine.join(other.machine, other.taken);
        path = path ? Path{path->machine, path->taken | other.taken} : other;
      }
      if (index == std::ssize(source_.instructions)) return path.value().machine;
      const Instruction& instruction = source_.instructions[index];
      if (path) run_instruction(instruction, path->machine);
      if (!path || instruction.action != Action::JumpUnless) continue;
      require<UnsupportedError>(instruction.target > index, "Kiln cannot read a loop from an ExecuTorch program.");
      const kiln::Value stays = truth_of(instruction.arguments[0], path->machine);
      if (uniform_value(stays) != 1) waiting.emplace(instruction.target, Path{path->machine, path->taken & ~stays});
      path->taken = path->taken & stays;
      if (uniform_value(stays) == 0) path.reset();
    }
  }

  const Method& source_;
  GraphContext context_;
  Machine::Frame frame_;
  kiln::Method result_;
  std::vector<int> inputs_;
};

// The whole numbers that a method gives with no work.
Sizes constants_of(const Program& program, std::string_view name) {
  const auto method = std::ranges::find(program.methods, name, &Method::name);
  Sizes numbers;
  if (method == program.methods.end() || !method->instructions.empty()) return numbers;
  for (const int id : with_items(method->values, method->outputs)) {
    if (const auto* number = std::get_if<int64_t>(&method->values[id])) numbers.push_back(*number);
  }
  return numbers;
}

// Tells `generate` what the stock LLM runner would assume.
void describe_language_model(const Program& program, Module& module) {
  if (constants_of(program, kMostTokensMethod).empty()) return;
  for (kiln::Method& method : module.methods) {
    if (method.name == "forward" && method.input_names.size() == 2) method.input_names = {"tokens", "position"};
  }
  Json options = Json::object();
  if (const Sizes ends = constants_of(program, kEndTokensMethod); !ends.empty()) options["eos_token_id"] = ends;
  module.metadata["generation"] = write_json(options);
}

}  // namespace

Module import_program(const Program& program, int64_t seed) {
  refuse_what_is_missing(program);
  Module module;
  try {
    for (const Method& method : program.methods) {
      const auto describes = [&](std::string_view prefix) { return method.name.starts_with(prefix); };
      if (std::ranges::any_of(
              std::array{kGradientsPrefix, kParametersPrefix, kNamesPrefix, kSharedStateMethod, kMetadataMethod},
              describes))
        continue;
      module.methods.push_back(MethodImporter(method, module.state).run());
      if (!module.methods.back().graph.state_writes.contains(kRandomState)) continue;
      module.state.try_emplace(kRandomState, StateEntry{tensor_of<int64_t>(DType::Int64, {2}, {seed, 0})});
    }
    describe_language_model(program, module);
    verify(module);
  } catch (const UnsupportedError&) {
    throw;
  } catch (const std::exception& error) {
    fail<FileError>("{}", error.what());
  }
  return module;
}

}  // namespace kiln::pte
