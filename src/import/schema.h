#pragma once

#include <optional>
#include "formats/json.h"
#include "kiln/tensor.h"

// Small facts of torch.export's JSON schema.
namespace kiln {

/// The layout of a tensor that is not sparse.
constexpr int kStridedLayout = 7;

/// Throws UnsupportedError, naming both versions, for a schema that this release cannot read.
/// A newer minor version only adds to the graph, where what is new is refused by name; but it may change a file's
/// layout.
void check_schema_version(const Json& program, bool is_file);

/// From the schema's ScalarType; for a complex one, that of its parts. Throws UnsupportedError for one that Kiln lacks.
DType dtype_from_schema(const Json& code);
int schema_code(DType dtype);
bool is_complex_code(const Json& code);
/// A Python int has no limit.
bool is_beyond_int64(const Json& number);
/// What holds a Python number exactly: int64, float64 or bool.
DType dtype_of_number(const Json& argument);

/// A union is an object with one member.
const std::string& tag_of(const Json& choice);
const Json& content_of(const Json& choice);

/// The sizes of the example that was traced, for a list of SymInts.
Sizes example_sizes(const Json& list);
/// The same for several lists. If a size depends on the data it has no example, so all are then made up alike.
std::vector<Sizes> example_sizes_together(std::initializer_list<const Json*> lists);

/// How a tensor lay in memory when it was traced.
struct ExampleLayout {
  Sizes strides;
  /// Its axes, outermost first, unless it has gaps or overlaps.
  std::optional<Sizes> order;
};
ExampleLayout example_layout(const Json& metadata);

}  // namespace kiln
