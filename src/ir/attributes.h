#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/shape.h"

namespace kiln {

class Graph;

/// The body of a branch or loop.
using Subgraph = std::shared_ptr<const Graph>;

using Attribute =
    std::variant<int64_t, double, std::string, DType, Dim, Sizes, std::vector<double>, Shape, Tensor, Subgraph>;

/// A node's named settings. Asking for one that is missing or of another kind throws ShapeError.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  bool has(std::string_view name) const { return find(name) != nullptr; }
  Attributes with(std::string name, Attribute value) const;
  Attributes without(std::string_view name) const;
  const std::vector<Entry>& entries() const { return entries_; }

  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  bool flag(std::string_view name) const { return has(name) && integer(name) != 0; }
  double real(std::string_view name) const { return get<double>(name); }
  const std::string& text(std::string_view name) const { return get<std::string>(name); }
  DType dtype(std::string_view name) const { return get<DType>(name); }
  const Dim& dim(std::string_view name) const { return get<Dim>(name); }
  const Sizes& integers(std::string_view name) const { return get<Sizes>(name); }
  const std::vector<double>& reals(std::string_view name) const { return get<std::vector<double>>(name); }
  const Shape& dims(std::string_view name) const { return get<Shape>(name); }
  const Tensor& tensor(std::string_view name) const { return get<Tensor>(name); }
  const Subgraph& subgraph(std::string_view name) const { return get<Subgraph>(name); }

  /// The same settings with every size worked out.
  Attributes bound(SymbolValues values) const;

 private:
  const Attribute* find(std::string_view name) const;

  template <class T>
  const T& get(std::string_view name) const {
    const T* value = std::get_if<T>(find(name));
    if (value == nullptr) fail<ShapeError>("the attribute '{}' is missing or of the wrong kind", name);
    return *value;
  }

  std::vector<Entry> entries_;
};

constexpr int64_t flag(bool value) { return value ? 1 : 0; }

/// Exact for everything but tensors, whose elements are shown only when they are few. A subgraph is its address.
std::string to_text(const Attributes& attributes);

}  // namespace kiln
