#include "import/scope.h"

#include "import/schema.h"

namespace kiln {

TensorRef& Scope::tensor(const Json& argument) {
  const auto found = tensors_.find(argument.at("name").get<std::string>());
  if (found == tensors_.end()) throw AlreadyRefused();  // NOLINT(hicpp-exception-baseclass)
  return found->second;
}

void Scope::define(const Json& argument, const TensorRef& tensor) {
  tensors_.insert_or_assign(argument.at("name").get<std::string>(), tensor);
}

const Json& Scope::metadata_of(const Json& argument) const {
  return json_.at("tensor_values").at(argument.at("name").get<std::string>());
}

Type Scope::type_of(const Json& argument) const {
  constexpr int kStrided = 7;
  const Json& metadata = metadata_of(argument);
  require<UnsupportedError>(metadata.at("layout") == kStrided, "sparse tensors are not supported");
  Type type{dtype_from_schema(metadata.at("dtype")), {}};
  for (const Json& size : items_of(metadata.at("sizes"))) type.shape.push_back(number(size));
  return type;
}

Dim Scope::expression(const Json& symbolic) const {
  const auto text = symbolic.at("expr_str").get<std::string>();
  if (const auto found = context_.parsed.find(text); found != context_.parsed.end()) return found->second;
  return context_.parsed[text] = parse_dim(text, [&](const std::string& name) {
           const auto found = context_.symbols.find(name);
           require<UnsupportedError>(found != context_.symbols.end(),
                                     "a size or number that depends on the data is not supported");
           return found->second;
         });
}

Dim Scope::number(const Json& argument) const {
  const std::string& tag = tag_of(argument);
  const Json& content = content_of(argument);
  if (tag == "as_int") return content.get<int64_t>();
  if (tag == "as_bool") return content.get<bool>() ? 1 : 0;
  if (tag == "as_float") return Dim::real(real_from_json(content));
  if (tag == "as_expr") return expression(content);
  require<UnsupportedError>(tag == "as_sym_int" || tag == "as_sym_float" || tag == "as_sym_bool",
                            "it is given a {} where Kiln expects a number",
                            tag.substr(std::min<size_t>(3, tag.size())));
  if (tag_of(content) != "as_name") return number(content);
  const Json& value = json_.at(tag.substr(3) + "_values").at(content_of(content).get<std::string>());
  require(!tag_of(value).starts_with("as_sym"), "a symbolic value refers to another");
  return number(value);
}

}  // namespace kiln
