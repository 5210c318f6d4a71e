#include "import/aten_call.h"

#include <algorithm>

#include "import/rules.h"
#include "import/schema.h"
#include "import/scope.h"
#include "ir/control.h"

namespace kiln {
namespace {

// These say where or how a result is stored, or are shown by its recorded type, which is checked.
constexpr std::string_view kImmaterialArguments[] = {
    "dtype", "layout",      "device",        "pin_memory",   "memory_format", "non_blocking",
    "copy",  "implicit",    "cudnn_enabled", "cudnn_enable", "size",          "shape",
    "sizes", "output_size", "half_to_float", "sparse",       "sparse_grad"};

int category_of(DType dtype) { return is_floating(dtype) ? 2 : (dtype == DType::Bool ? 0 : 1); }

DType wider(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == DType::UInt8 && b == DType::Int8) return DType::Int16;
  return a == DType::Float16 && b == DType::BFloat16 ? DType::Float32 : b;
}

// Under autocast these narrow their operands to their result's dtype. The others only ever widen them.
bool is_narrowed_by_autocast(const std::string& target) {
  constexpr std::string_view kNames[] = {
      "linear.", "matmul.", "mm.", "bmm.", "addmm.", "baddbmm.", "conv", "prelu.", "scaled_dot_product_attention.",
      "einsum."};
  const std::string_view name = std::string_view(target).substr(target.rfind('.', target.rfind('.') - 1) + 1);
  return std::ranges::any_of(kNames, [&](std::string_view known) { return name.starts_with(known); });
}

}  // namespace

std::vector<const Json*> tensor_results(const Json& node) {
  std::vector<const Json*> results;
  for (const Json& output : items_of(node.at("outputs"))) {
    if (tag_of(output) != "as_tensors") {
      results.push_back(tag_of(output) == "as_tensor" ? &content_of(output) : nullptr);
      continue;
    }
    for (const Json& item : items_of(content_of(output))) results.push_back(&item);
  }
  return results;
}

Graph& AtenCall::graph() const { return scope_.graph(); }

const Json* AtenCall::find(std::string_view name) const {
  read_.emplace(name);
  for (const Json& input : items_of(node_.at("inputs"))) {
    if (input.at("name").get_ref<const std::string&>() != name) continue;
    return tag_of(input.at("arg")) == "as_none" ? nullptr : &input.at("arg");
  }
  return nullptr;
}

const Json& AtenCall::get(std::string_view name) const {
  const Json* argument = find(name);
  if (argument == nullptr) fail<UnsupportedError>("it has no argument '{}'", name);
  return *argument;
}

void AtenCall::require_all_read() const {
  for (const Json& input : items_of(node_.at("inputs"))) {
    const auto& name = input.at("name").get_ref<const std::string&>();
    require<UnsupportedError>(read_.contains(name) || tag_of(input.at("arg")) == "as_none" ||
                                  std::ranges::count(kImmaterialArguments, name) > 0,
                              "its argument '{}' is not supported", name);
  }
}

bool AtenCall::has(std::string_view name) const { return find(name) != nullptr; }

bool AtenCall::is_tensor(std::string_view name) const { return has(name) && tag_of(get(name)) == "as_tensor"; }

bool AtenCall::is_complex(std::string_view name) const {
  return is_tensor(name) ? scope_.is_complex(content_of(get(name))) : has(name) && tag_of(get(name)) == "as_complex";
}

bool AtenCall::is_from_data(std::string_view name) const { return has(name) && scope_.number_from_data(get(name)); }

Value AtenCall::read(const Json& tensor, bool is_index) const {
  if (scope_.is_complex(tensor)) return scope_.tensor(tensor, part_).read();
  const Value value = scope_.tensor(tensor).read();
  if (part_ == Part::Imaginary && (!is_index || is_floating(value.dtype()))) return full_like(value, 0);
  const bool converts = scope_.mode().autocasts && is_floating(value.dtype()) && value.dtype() != DType::Float64 &&
                        has_result(0) && (dtype() == DType::Float32 || is_narrowed_by_autocast(node_.at("target")));
  return cast(value, converts ? dtype() : shown(value.dtype()));
}

Value AtenCall::tensor(std::string_view name) const {
  require<UnsupportedError>(is_tensor(name), "its argument '{}' is not a tensor", name);
  return read(content_of(get(name)), name == "mask" || name == "condition" || name == "index");
}

Value AtenCall::self() const { return tensor(node_.at("inputs").at(0).at("name").get_ref<const std::string&>()); }

std::optional<Value> AtenCall::optional_tensor(std::string_view name) const {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<std::optional<Value>> AtenCall::optional_tensors(std::string_view name) const {
  std::vector<std::optional<Value>> values;
  for (const Json& item : items_of(content_of(get(name)))) {
    if (item.contains("as_none")) {
      values.emplace_back();
    } else {
      values.emplace_back(read(item.contains("name") ? item : content_of(item), name == "indices"));
    }
  }
  return values;
}

std::vector<Value> AtenCall::tensors(std::string_view name) const {
  std::vector<Value> values;
  for (const std::optional<Value>& value : optional_tensors(name)) {
    if (!value) fail<UnsupportedError>("its list '{}' holds None", name);
    values.push_back(*value);
  }
  return values;
}

Value AtenCall::operand(std::string_view name, DType dtype) const {
  if (is_tensor(name)) return cast(tensor(name), dtype);
  if (is_complex(name)) {
    require<UnsupportedError>(name != "alpha", "its alpha is complex");
    return scalar(graph(), dtype, real_from_json(content_of(get(name)).at(part_ == Part::Real ? "real" : "imag")));
  }
  if (part_ == Part::Imaginary && name != "alpha" && name != "diagonal") return scalar(graph(), dtype, 0.0);
  if (is_from_data(name)) return cast(scope_.number_as_value(get(name)), dtype);
  if (tag_of(get(name)) == "as_float") return scalar(graph(), dtype, real(name));
  return scalar(graph(), dtype, dim(name));
}

Value AtenCall::operand_or(std::string_view name, DType dtype, double fallback) const {
  return has(name) ? operand(name, dtype) : scalar(graph(), dtype, fallback);
}

// Tensors with axes outrank those without, which outrank Python numbers; a lower rank counts only if it brings a
// higher category, such as a float beside integers.
DType AtenCall::promoted(std::initializer_list<std::string_view> names) const {
  std::optional<DType> by_rank[3];
  for (std::string_view name : names) {
    if (!has(name)) continue;
    const std::string& tag = tag_of(get(name));
    DType dtype = tag.ends_with("float") ? DType::Float32 : (tag.ends_with("bool") ? DType::Bool : DType::Int64);
    if (is_tensor(name)) dtype = tensor(name).dtype();
    std::optional<DType>& slot = by_rank[is_tensor(name) ? (tensor(name).rank() > 0 ? 0 : 1) : 2];
    slot = wider(slot.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& dtype : by_rank) {
    if (dtype && (!result || category_of(*dtype) > category_of(*result))) result = dtype;
  }
  return result.value_or(DType::Float32);
}

Dim AtenCall::dim(std::string_view name) const { return scope_.number(get(name)); }

Shape AtenCall::dims(std::string_view name) const {
  const Json& content = content_of(get(name));
  if (!content.is_array()) return {dim(name)};
  Shape shape;
  for (const Json& item : content)
    shape.push_back(item.is_object() ? scope_.number({{"as_sym_int", item}}) : Dim(item.get<int64_t>()));
  return shape;
}

double AtenCall::real(std::string_view name) const {
  return tag_of(get(name)) == "as_float" ? real_from_json(content_of(get(name))) : static_cast<double>(integer(name));
}

std::optional<double> AtenCall::literal(std::string_view name) const {
  const bool fixed = has(name) && (tag_of(get(name)) == "as_float" || tag_of(get(name)) == "as_int");
  return fixed ? std::optional(real(name)) : std::nullopt;
}

std::vector<double> AtenCall::reals(std::string_view name) const {
  std::vector<double> values;
  require<UnsupportedError>(!tag_of(get(name)).starts_with("as_sym"), "its argument '{}' is dynamic", name);
  for (const Json& item : items_of(content_of(get(name)))) values.push_back(real_from_json(item));
  return values;
}

std::string AtenCall::text_or(std::string_view name, const std::string& fallback) const {
  return has(name) ? content_of(get(name)).get<std::string>() : fallback;
}

Sizes AtenCall::integers(std::string_view name) const {
  Sizes values;
  for (const Dim& value : has(name) ? dims(name) : Shape()) values.push_back(value.constant());
  return values;
}

Sizes AtenCall::per_axis(std::string_view name, size_t count, int64_t fallback) const {
  Sizes values = integers(name);
  if (values.size() <= 1) values.resize(count, values.empty() ? fallback : values[0]);
  require<ShapeError>(values.size() == count, "'{}' does not have {} entries", name, count);
  return values;
}

Type AtenCall::result_type(size_t index) const {
  const std::vector<const Json*> results = tensor_results(node_);
  require<ShapeError>(index < results.size() && results[index] != nullptr, "its result {} is not a tensor", index);
  const Type type = scope_.type_of(*results[index]);
  return {shown(type.dtype), type.shape};
}

size_t AtenCall::result_count() const { return tensor_results(node_).size(); }

bool AtenCall::has_result(size_t index) const {
  return index < result_count() && tensor_results(node_)[index] != nullptr;
}

const Json& AtenCall::first_result() const {
  require<ShapeError>(has_result(0), "its result is not a tensor");
  return scope_.metadata_of(*tensor_results(node_)[0]);
}

size_t AtenCall::result_rank() const { return first_result().at("sizes").size(); }

bool AtenCall::knows_result_shape() const {
  return std::ranges::none_of(items_of(first_result().at("sizes")),
                              [&](const Json& size) { return scope_.new_symbol(size).has_value(); });
}

DType AtenCall::dtype() const { return shown(dtype_from_schema(first_result().at("dtype"))); }

Dim AtenCall::storage_start() const {
  return scope_.number(scope_.metadata_of(scope_.origin_of(content_of(get("self")))).at("storage_offset"));
}

std::pair<Value, Dim> AtenCall::storage() const {
  const Json& origin = scope_.origin_of(content_of(get("self")));
  const std::optional<Sizes> order = example_layout(scope_.metadata_of(origin)).order;
  require<UnsupportedError>(order.has_value(),
                            "it reads the storage of a tensor with gaps or overlaps; make that contiguous first");
  const Dim offset = scope_.number(scope_.metadata_of(content_of(get("self"))).at("storage_offset"));
  return {flatten(permute(read(origin, false), *order)), offset - storage_start()};
}

Dim AtenCall::count_of(Value mask) const {
  std::map<NodeId, Dim>& counts = scope_.context().counts;
  if (const auto found = counts.find(mask.id()); found != counts.end()) return found->second;
  const double most = product(mask.shape()).bounds().max;
  return counts[mask.id()] =
             measure(aten::count_true(mask), {"count", 0, most < 0x1p62 ? static_cast<int64_t>(most) : kUnbounded});
}

void AtenCall::require_on_call(const Dim& condition) const { scope_.require_on_call(condition); }

void AtenCall::overwrite(std::string_view name, Value value) const {
  scope_.tensor(content_of(get(name))).write(value, false);
}

Value AtenCall::random(const Shape& shape) const {
  return graph().add(Op::Random, {scope_.random_state()},
                     {{"shape", shape}, {"stream", scope_.context().random_streams++}});
}

}  // namespace kiln
