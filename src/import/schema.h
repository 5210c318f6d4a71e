#pragma once

#include "formats/json.h"
#include "kiln/tensor.h"

// Small facts of torch.export's JSON schema.
namespace kiln {

/// Throws UnsupportedError, naming both versions, for a schema that this release cannot read.
void check_schema_version(const Json& program);

/// From the schema's ScalarType. Throws UnsupportedError for one that Kiln lacks.
DType dtype_from_schema(const Json& code);

/// A union is an object with one member.
const std::string& tag_of(const Json& choice);
const Json& content_of(const Json& choice);

/// The sizes of the example that was traced, for a list of SymInts.
Sizes example_sizes(const Json& list);

}  // namespace kiln
