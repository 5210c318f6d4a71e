// A kernel is an ATen operator with its results passed in, so a call is put as torch.export would and imported so.
#include <algorithm>

#include "core/strides.h"
#include "formats/executorch/layout.h"
#include "import/executorch/calls.h"
#include "import/nodes.h"
#include "import/schema.h"
#include "ir/control.h"

namespace kiln::pte {
namespace {

using Function = Dim::Function;

Dim combined(const std::string& name, const Dim& a, const Dim& b, bool truncates) {
  const bool is_real = a.is_real() || b.is_real();
  if (name == "add") return is_real ? Dim::apply(Function::RealAdd, a, b) : a + b;
  if (name == "mul") return is_real ? Dim::apply(Function::RealMultiply, a, b) : a * b;
  if (name == "sub") return combined("add", a, combined("mul", b, -1, false), false);
  if (name == "truediv") return Dim::apply(Function::RealDivide, a, b);
  if (name == "floordiv" && is_real) return Dim::apply(Function::Floor, Dim::apply(Function::RealDivide, a, b));
  if (name == "floordiv" && (!truncates || (a.bounds().min >= 0 && b.bounds().min >= 0))) return floor_divide(a, b);
  if (name == "floordiv") return Dim::apply(Function::Trunc, Dim::apply(Function::RealDivide, a, b));
  if (name == "mod") return a - combined("floordiv", a, b, true) * b;
  if (name == "sym_max") return max(a, b);
  if (name == "sym_min") return min(a, b);
  if (name == "eq") return Dim::apply(Function::Equal, a, b);
  if (name == "lt" || name == "ge") return name == "lt" ? is_less(a, b) : 1 - is_less(a, b);
  return name == "gt" ? is_less(b, a) : 1 - is_less(b, a);
}

Dim computed_number(const KernelCall& call) {
  const std::string name = call.name();
  if (name == "sym_size") return call.tensor("self").size(call.number("dim").constant());
  if (name == "sym_numel") return product(call.tensor("self").shape());
  if (name == "_local_scalar_dense") {
    const kiln::Value x = call.tensor("self");
    require<UnsupportedError>(!is_floating(x.dtype()), "The program makes a Python float of a tensor.");
    return measure(x, {"number", kLeastNumber});
  }
  Dim a = call.number("a");
  if (call.has("b")) return combined(name, a, call.number("b"), call.kernel.target.ends_with(".int"));
  if (name == "neg") return combined("mul", a, -1, false);
  if (name == "sym_not") return 1 - a;
  if (name == "sym_float") return Dim::apply(Function::RealMultiply, a, Dim::real(1));
  if (!a.is_real()) return a;
  return Dim::apply(name == "ceil" ? Function::Ceil : (name == "round" ? Function::Round : Function::Trunc), a);
}

bool is_quantized(const Kernel& kernel) { return kernel.target.starts_with("quantized_decomposed."); }

class AtenNode {
 public:
  AtenNode(const KernelCall& call, GraphContext& context)
      : call_(call), machine_(call.machine), scope_(context, symbols_, graph_, {}) {}

  void import() {
    const Kernel& kernel = call_.kernel;
    Json inputs = Json::array();
    for (const std::string& name : kernel.parameters) {
      if (name.ends_with("dtype") && is_quantized(kernel) && call_.has(name)) {
        const std::optional<DType> dtype = dtype_with_code(call_.number(name).constant());
        require<UnsupportedError>(dtype.has_value(), "The program quantises to a dtype that Kiln lacks.");
        inputs.push_back({{"name", name}, {"arg", {{"as_scalar_type", schema_code(*dtype)}}}});
      } else if (name != "dtype" && name != "memory_format") {
        inputs.push_back({{"name", name}, {"arg", argument(call_.id(name))}});
      }
    }
    const std::vector<int> results = result_ids();
    Json outputs = Json::array();
    for (size_t i = 0; i < results.size(); ++i) {
      outputs.push_back(results[i] < 0 ? Json{{"as_none", true}} : Json{{"as_tensor", result(results[i], i)}});
    }
    const std::string target =
        kernel.outs > 0 ? kernel.target : "aten." + call_.name().erase(call_.name().size() - 1) + ".default";
    graph_["nodes"].push_back(
        {{"target", "torch.ops." + target}, {"inputs", inputs}, {"outputs", outputs}, {"metadata", Json::object()}});
    MissingOperators missing;
    import_nodes(scope_, missing);
    missing.report();
    for (const auto& [id, name, value] : operands_) {
      if (scope_.tensor(name).read().id() != value.id()) machine_.write(id, scope_.tensor(name).read());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] >= 0) store(results[i], i);
    }
  }

 private:
  // -1 stands for one that is not asked for.
  std::vector<int> result_ids() const {
    const std::vector<Value>& values = machine_.method().values;
    if (call_.kernel.outs == 0) return {call_.arguments[0]};
    const auto first = call_.arguments.begin() + std::ssize(call_.kernel.parameters);
    std::vector<int> ids = with_items(values, {first, call_.arguments.end() - 1});
    for (size_t i = 0; i < ids.size(); ++i) {
      const bool is_masked =
          call_.has("output_mask") && !std::get<std::vector<bool>>(values[call_.id("output_mask")]).at(i);
      if (is_masked || !machine_.is_tensor(ids[i])) ids[i] = -1;
    }
    return ids;
  }

  void store(int id, size_t index) {
    std::optional<kiln::Value> value;
    try {
      value = scope_.tensor({{"name", message("result{}", index)}}).read();
    } catch (const UnsupportedError&) {
      return machine_.spoil(id);  // it serves only PyTorch's own backward pass
    }
    machine_.write(id, *value);
  }

  Json symbolic(const std::optional<Dim>& size, int64_t hint) {
    if (size && size->is_constant()) return {{"as_int", size->constant()}};
    const std::string name = message("size{}", names_++);
    if (size) symbols_.known[name] = *size;
    return {{"as_expr", {{"expr_str", name}, {"hint", {{"as_int", hint}}}}}};
  }

  Json declare(const std::string& name, const TensorValue& tensor, const std::optional<Shape>& shape) {
    require<ShapeError>(!shape || shape->size() == tensor.sizes.size(), "a result has the wrong rank");
    Json sizes = Json::array();
    Json strides = Json::array();
    for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
      sizes.push_back(symbolic(shape ? std::optional((*shape)[axis]) : std::nullopt, tensor.sizes[axis]));
    }
    for (const int64_t stride : row_major_strides(tensor.sizes)) strides.push_back({{"as_int", stride}});
    graph_["tensor_values"][name] = {{"dtype", schema_code(tensor.dtype)},
                                     {"sizes", sizes},
                                     {"strides", strides},
                                     {"storage_offset", {{"as_int", 0}}},
                                     {"requires_grad", false},
                                     {"device", {{"type", "cpu"}, {"index", nullptr}}},
                                     {"layout", kStridedLayout}};
    return {{"name", name}};
  }

  Json result(int id, size_t index) {
    const TensorValue& tensor = machine_.tensor(id);
    return declare(message("result{}", index), tensor,
                   tensor.is_dynamic ? result_shape(call_, index) : to_shape(tensor.sizes));
  }

  Json operand(int id) {
    const kiln::Value value = machine_.read(id);
    Json name = declare(message("operand{}", operands_.size()), machine_.tensor(id), value.shape());
    scope_.define(name, TensorRef(value));
    operands_.emplace_back(id, name, value);
    return name;
  }

  Json number(int id) {
    const Value& value = machine_.method().values[id];
    const auto* real = std::get_if<double>(&value);
    if (real != nullptr && !machine_.is_computed(id)) return {{"as_float", real_to_json(*real)}};
    const Dim number = machine_.number(id);
    if (!number.is_constant()) return {{number.is_real() ? "as_sym_float" : "as_sym_int", symbolic(number, 1)}};
    return std::holds_alternative<bool>(value) ? Json{{"as_bool", number != 0}} : Json{{"as_int", number.constant()}};
  }

  Json tensors(const TensorList& list) {
    Json items = Json::array();
    for (const int id : list.ids) {
      const bool is_none = id < 0 || !machine_.is_tensor(id);
      items.push_back(is_none ? Json{{"as_none", true}}
                              : (list.may_hold_none ? Json{{"as_tensor", operand(id)}} : operand(id)));
    }
    return {{list.may_hold_none ? "as_optional_tensors" : "as_tensors", items}};
  }

  Json integers(const IntegerList& list) {
    const bool is_fixed = std::ranges::all_of(list.ids, [&](int id) { return machine_.number(id).is_constant(); });
    Json items = Json::array();
    for (const int id : list.ids) {
      items.push_back(is_fixed ? Json(machine_.number(id).constant()) : symbolic(machine_.number(id), 1));
    }
    return {{is_fixed ? "as_ints" : "as_sym_ints", items}};
  }

  Json argument(int id) {
    const Value& value = machine_.method().values[id];
    if (std::holds_alternative<std::monostate>(value)) return {{"as_none", true}};
    if (machine_.is_tensor(id)) return {{"as_tensor", operand(id)}};
    if (const auto* list = std::get_if<TensorList>(&value)) return tensors(*list);
    if (const auto* list = std::get_if<IntegerList>(&value)) return integers(*list);
    if (const auto* text = std::get_if<std::string>(&value)) return {{"as_string", *text}};
    if (const auto* reals = std::get_if<std::vector<double>>(&value)) return {{"as_floats", *reals}};
    if (const auto* truths = std::get_if<std::vector<bool>>(&value)) return {{"as_bools", *truths}};
    return number(id);
  }

  const KernelCall& call_;
  Machine& machine_;
  Json graph_ = {{"nodes", Json::array()}, {"tensor_values", Json::object()}, {"sym_int_values", Json::object()}};
  SymbolTable symbols_;
  Scope scope_;
  std::vector<std::tuple<int, Json, kiln::Value>> operands_;
  int names_ = 0;
};

}  // namespace

std::string KernelCall::name() const {
  const size_t first = kernel.target.find('.') + 1;
  return kernel.target.substr(first, kernel.target.rfind('.') - first);
}

bool KernelCall::has(std::string_view parameter) const {
  return std::ranges::count(kernel.parameters, parameter) > 0 &&
         !std::holds_alternative<std::monostate>(machine.method().values[id(parameter)]);
}

int KernelCall::id(std::string_view parameter) const {
  return arguments.at(std::ranges::find(kernel.parameters, parameter) - kernel.parameters.begin());
}

Shape KernelCall::numbers(std::string_view parameter) const {
  Shape shape;
  for (const int item : with_items(machine.method().values, {id(parameter)})) shape.push_back(machine.number(item));
  return shape;
}

void import_kernel(const KernelCall& call, GraphContext& context) {
  Machine& machine = call.machine;
  require<FileError>(call.arguments.size() == call.kernel.stack_size(), "a call of {} has {} arguments",
                     call.kernel.target, call.arguments.size());
  const int result = call.arguments.back();
  if (call.name() == "et_view") {
    return machine.bind(result, reshape(call.tensor("self"), completed(call.numbers("size"), -1, call.tensor("self"))));
  }
  if (call.kernel.outs == 0 && !call.name().ends_with('_')) return machine.set_number(result, computed_number(call));
  if (const std::optional<kiln::Value> value = is_quantized(call.kernel) ? quantized_kernel(call) : std::nullopt) {
    return machine.write(result, cast(*value, machine.tensor(result).dtype));
  }
  if (!call.kernel.target.starts_with("dim_order_ops.")) return AtenNode(call, context).import();
  // The result's own order of axes says all that these do about layout.
  const DType dtype = machine.tensor(result).dtype;
  machine.write(result, call.has("self") ? cast(call.tensor("self"), dtype)
                                         : full(machine.graph(), {dtype, call.numbers("size")}, 0));
}

}  // namespace kiln::pte
