#include "import/schema.h"

#include "core/format.h"

namespace kiln {

void check_schema_version(const Json& program) {
  constexpr int kMajor = 8;  // a minor version only adds things, and those are refused one by one
  const int major = program.at("schema_version").at("major");
  const int minor = program.at("schema_version").at("minor");
  require<UnsupportedError>(major == kMajor,
                            "The program has export schema {}.{}, but this release of Kiln reads {}.x. {}", major,
                            minor, kMajor, major > kMajor ? "Upgrade Kiln." : "Export it again with a newer PyTorch.");
}

DType dtype_from_schema(const Json& code) {
  switch (const int number = code.get<int>()) {
    case 1: return DType::UInt8;
    case 2: return DType::Int8;
    case 3: return DType::Int16;
    case 4: return DType::Int32;
    case 5: return DType::Int64;
    case 6: return DType::Float16;
    case 7: return DType::Float32;
    case 8: return DType::Float64;
    case 12: return DType::Bool;
    case 13: return DType::BFloat16;
    default:
      fail<UnsupportedError>("{} tensors are not supported",
                             number >= 9 && number <= 11 ? "complex" : "8-bit float and wide unsigned");
  }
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

}  // namespace kiln
