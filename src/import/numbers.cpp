// Nodes that give Python numbers, and assertions. A number from the data stays a 0-d value, so that using it in
// arithmetic does not split the plan. Any other is recorded as an expression over sizes, and needs no node.
#include <algorithm>
#include <map>

#include "import/nodes.h"
#include "import/schema.h"
#include "ir/control.h"
#include "ir/recomputation.h"

namespace kiln {
namespace {

using Arithmetic = Value (*)(Value a, Value b);

Value as_real(Value x) { return cast(x, DType::Float64); }

template <Op kOp, bool kSwapped = false>
Value apply(Value a, Value b) {
  return kSwapped ? binary(kOp, b, a) : binary(kOp, a, b);
}

// An int stays as it is, since a float would lose its low bits.
template <Op kOp>
Value rounded(Value a, Value /*b*/) {
  return is_floating(a.dtype()) ? unary(kOp, a) : a;
}

const std::map<std::string_view, Arithmetic>& python_operators() {
  static const std::map<std::string_view, Arithmetic> operators = {
      {"add", apply<Op::Add>},
      {"sub", apply<Op::Sub>},
      {"mul", apply<Op::Mul>},
      {"pow", apply<Op::Pow>},
      {"truediv", [](Value a, Value b) { return as_real(a) / as_real(b); }},
      {"floordiv", aten::floor_quotient},
      {"mod", aten::python_remainder},
      {"eq", apply<Op::Equal>},
      {"ne", apply<Op::NotEqual>},
      {"lt", apply<Op::Less>},
      {"le", apply<Op::LessEqual>},
      {"gt", apply<Op::Less, true>},
      {"ge", apply<Op::LessEqual, true>},
      {"and_", apply<Op::And>},
      {"or_", apply<Op::Or>},
      {"sym_max", apply<Op::Maximum>},
      {"sym_min", apply<Op::Minimum>},
      {"neg", [](Value a, Value) { return -a; }},
      {"abs", [](Value a, Value) { return abs(a); }},
      {"sym_not", [](Value a, Value) { return ~a; }},
      {"pos", [](Value a, Value) { return a; }},
      {"sym_float", [](Value a, Value) { return a; }},
      {"sym_int", rounded<Op::Trunc>},
      {"trunc", rounded<Op::Trunc>},
      {"floor", rounded<Op::Floor>},
      {"round", rounded<Op::Round>},
      {"ceil", [](Value a, Value) { return -rounded<Op::Floor>(-a, a); }},
      {"_sym_sqrt", [](Value a, Value) { return sqrt(as_real(a)); }}};
  return operators;
}

void compute(Scope& scope, const Json& node, std::string_view name) {
  const Json& inputs = node.at("inputs");
  const auto from_data = [&](const Json& input) { return scope.number_from_data(input.at("arg")).has_value(); };
  const auto found = python_operators().find(name.substr(name.rfind('.') + 1));
  if (found == python_operators().end() || std::none_of(inputs.begin(), inputs.end(), from_data)) return;
  const size_t last = tag_of(inputs.back().at("arg")) == "as_none" ? 0 : inputs.size() - 1;
  require<UnsupportedError>(found->first != "round" || last == 0, "it rounds to a number of digits");
  const Value a = scope.number_as_value(argument_at(node, 0));
  const Value b = scope.number_as_value(argument_at(node, last));
  const Json& result = node.at("outputs").at(0);
  const DType dtype = std::max({a.dtype(), b.dtype(), dtype_of_number(result)});
  scope.define_number(result, found->second(cast(a, dtype), cast(b, dtype)));
}

// torchvision declares that nms keeps two boxes or more, only because that was once the default for such a size.
bool asserts_two_boxes(const Scope& scope, const Json& truth) {
  const Json::json_pointer name("/as_sym_bool/as_name");
  const Json::json_pointer text("/as_expr/expr_str");
  if (!truth.contains(name)) return false;
  const std::string claim = scope.json().at("sym_bool_values").at(truth.at(name).get<std::string>()).value(text, "");
  const Json& nodes = scope.json().at("nodes");
  return claim.ends_with("Integer(2))") && std::any_of(nodes.begin(), nodes.end(), [&](const Json& node) {
           if (node.at("target") != "torch.ops.torchvision.nms.default") return false;
           const Json& count = scope.metadata_of(content_of(node.at("outputs").at(0))).at("sizes").at(0);
           return claim == message("GreaterThan({}, Integer(2))", count.value(text, ""));
         });
}

void assert_scalar(Scope& scope, const Json& node) {
  if (asserts_two_boxes(scope, argument_at(node, 0))) return;
  const std::optional<Value> truth = scope.number_from_data(argument_at(node, 0));
  if (!truth) return scope.require_on_call(scope.number(argument_at(node, 0)));
  require_true(*truth, AtenCall(scope, node).text_or("assert_msg", "An assertion fails"));
}

// PyTorch follows these with plain assertions of whatever they promise.
bool is_only_a_hint(std::string_view name) {
  return name.starts_with("aten._assert_tensor_metadata.") || name.starts_with("aten.sym_constrain_range") ||
         name.starts_with("aten._print.") || name.starts_with("profiler.");
}

}  // namespace

bool import_number(Scope& scope, const Json& node, std::string_view name) {
  // Capture marks an activation checkpoint with these.
  const std::string printed = name == "aten._print.default" ? AtenCall(scope, node).text_or("s", "") : "";
  if (printed == "kiln:recompute" || printed == "kiln:keep")
    start_segment(scope.graph(), printed == "kiln:keep" ? Recomputation::Nothing : Recomputation::All);
  if (is_only_a_hint(name)) return true;
  if (name == "aten._assert_scalar.default") {
    assert_scalar(scope, node);
    return true;
  }
  const AtenCall call(scope, node);
  if (name.starts_with("aten._assert_async.")) {
    require_true(call.self(), call.text_or("assert_msg", "An assertion fails"));
    return true;
  }
  if (name == "aten._linalg_check_errors.default") {
    require_true(equal(scope.tensor(content_of(argument_at(node, 0))).read(), 0), "A matrix cannot be factorised");
    return true;
  }
  const Json& outputs = node.at("outputs");
  if (outputs.size() != 1 || !tag_of(outputs.at(0)).starts_with("as_sym_") || name.starts_with("higher_order."))
    return false;
  if (name == "aten.item.default" || name == "aten._local_scalar_dense.default") {
    scope.define_number(outputs.at(0), call.self());
    return true;
  }
  if (name.starts_with("aten.sym_")) return true;
  if (!tensor_arguments(node).empty()) return false;
  compute(scope, node, name);
  return true;
}

}  // namespace kiln
