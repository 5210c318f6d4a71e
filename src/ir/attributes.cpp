#include "ir/attributes.h"

#include "core/elements.h"

namespace kiln {
namespace {

constexpr int64_t kMaxElementsShown = 4;

struct Describe {
  std::string operator()(const auto& value) const { return message("{}", value); }
  std::string operator()(const std::string& text) const { return message("{:?}", text); }
  std::string operator()(const Subgraph& graph) const {
    return message("@{:x}", reinterpret_cast<uintptr_t>(graph.get()));
  }

  std::string operator()(const std::vector<double>& reals) const {
    std::vector<std::string> parts;
    parts.reserve(reals.size());
    for (double real : reals) parts.push_back(message("{}", real));
    return "[" + join(parts, ", ") + "]";
  }

  std::string operator()(const Tensor& tensor) const {
    if (tensor.size() > kMaxElementsShown) return "[...]";
    return is_floating(tensor.dtype()) ? (*this)(elements_of<double>(tensor)) : to_text(elements_of<int64_t>(tensor));
  }
};

}  // namespace

const Attribute* Attributes::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.first == name) return &entry.second;
  }
  return nullptr;
}

Attributes Attributes::with(std::string name, Attribute value) const {
  Attributes result = without(name);
  result.entries_.emplace_back(std::move(name), std::move(value));
  return result;
}

Attributes Attributes::without(std::string_view name) const {
  Attributes result = *this;
  std::erase_if(result.entries_, [&](const Entry& entry) { return entry.first == name; });
  return result;
}

Attributes Attributes::bound(SymbolValues values) const {
  Attributes result = *this;
  for (auto& [name, attribute] : result.entries_) {
    if (auto* dim = std::get_if<Dim>(&attribute)) {
      *dim = dim->is_real() ? Dim::real(dim->evaluate_real(values)) : Dim(dim->evaluate(values));
    } else if (auto* shape = std::get_if<Shape>(&attribute)) {
      for (Dim& size : *shape) size = size.evaluate(values);
    }
  }
  return result;
}

std::string to_text(const Attributes& attributes) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : attributes.entries()) parts.push_back(name + "=" + std::visit(Describe(), value));
  return join(parts, ", ");
}

}  // namespace kiln
