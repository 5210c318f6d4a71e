#include "import/schema.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/dim_parser.h"
#include "ir/strided.h"

namespace kiln {

void check_schema_version(const Json& program, bool is_file) {
  constexpr int kMajor = 8;
  constexpr int kMinor = 20;
  const int major = program.at("schema_version").at("major");
  const int minor = program.at("schema_version").at("minor");
  if (major == kMajor && (minor <= kMinor || !is_file)) return;
  const std::string_view way_round = major == kMajor ? ", or pass it the result of torch.export.load" : "";
  fail<UnsupportedError>(
      "The program has export schema {}.{}, but this release of Kiln reads {}.0 to {}.{}. {}", major, minor, kMajor,
      kMajor, kMinor, major < kMajor ? "Export it again with a newer PyTorch." : message("Upgrade Kiln{}.", way_round));
}

DType dtype_from_schema(const Json& code) {
  switch (code.get<int>()) {
    case 1: return DType::UInt8;
    case 2: return DType::Int8;
    case 3: return DType::Int16;
    case 4: return DType::Int32;
    case 5: return DType::Int64;
    case 6:
    case 9: return DType::Float16;
    case 7:
    case 10: return DType::Float32;
    case 8:
    case 11: return DType::Float64;
    case 12: return DType::Bool;
    case 13: return DType::BFloat16;
    default: fail<UnsupportedError>("8-bit float and wide unsigned tensors are not supported");
  }
}

int schema_code(DType dtype) {
  constexpr int kCodes[] = {12, 1, 2, 3, 4, 5, 6, 13, 7, 8};  // in DType's order
  return kCodes[static_cast<size_t>(dtype)];
}

bool is_complex_code(const Json& code) { return code >= 9 && code <= 11; }

bool is_beyond_int64(const Json& number) {
  return number.is_number_float() || (number.is_number_unsigned() && number.get<uint64_t>() > uint64_t{kUnbounded});
}

DType dtype_of_number(const Json& argument) {
  const std::string& tag = tag_of(argument);
  if (tag == "as_int" && is_beyond_int64(content_of(argument))) return DType::Float64;
  return tag.ends_with("float") ? DType::Float64 : (tag.ends_with("bool") ? DType::Bool : DType::Int64);
}

const std::string& tag_of(const Json& choice) {
  require(choice.is_object() && choice.size() == 1, "a union in the graph does not have exactly one member");
  return choice.begin().key();
}

const Json& content_of(const Json& choice) { return choice.at(tag_of(choice)); }

Sizes example_sizes(const Json& list) {
  Sizes sizes;
  for (const Json& size : items_of(list)) {
    sizes.push_back(tag_of(size) == "as_int" ? content_of(size) : content_of(size).at("hint").at("as_int"));
  }
  return sizes;
}

std::vector<Sizes> example_sizes_together(std::initializer_list<const Json*> lists) {
  constexpr int64_t kMadeUpSize = 1024;
  const auto has_example = [](const Json& size) {
    return tag_of(size) == "as_int" || !content_of(size).value("hint", Json()).is_null();
  };
  const bool traced =
      std::ranges::all_of(lists, [&](const Json* list) { return std::ranges::all_of(items_of(*list), has_example); });
  std::vector<Sizes> examples;
  for (const Json* list : lists) {
    examples.push_back(traced ? example_sizes(*list) : Sizes());
    for (size_t i = 0; !traced && i < list->size(); ++i) {
      const Json& size = content_of(list->at(i));
      const auto made_up = [&](const std::string&) { return kMadeUpSize; };
      examples.back().push_back(size.is_number()
                                    ? size.get<int64_t>()
                                    : parse_dim(size.at("expr_str").get<std::string>(), made_up).constant());
    }
  }
  return examples;
}

ExampleLayout example_layout(const Json& metadata) {
  const std::vector<Sizes> example = example_sizes_together({&metadata.at("sizes"), &metadata.at("strides")});
  const Sizes& shape = example[0];
  const Sizes& strides = example[1];
  require(strides.size() == shape.size(), "strides are missing");
  Sizes order = axis_range(0, std::ssize(shape));
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides[axis]; });
  const Sizes dense = evaluate(dense_strides(to_shape(shape), order), {});
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    if (shape[axis] > 1 && dense[axis] != strides[axis] && element_count(shape) > 0) return {strides, std::nullopt};
  }
  return {strides, order};
}

}  // namespace kiln
