#include "export/stablehlo/function.h"

#include <utility>

namespace kiln::stablehlo {
namespace {

template <class Describe>
std::string listed(std::span<const Slot> slots, const Describe& describe) {
  std::vector<std::string> parts;
  for (const Slot slot : slots) parts.push_back(describe(slot));
  return join(parts, ", ");
}

}  // namespace

std::string string_literal(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    const bool is_plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    result += is_plain ? std::string(1, letter) : message("\\{:02X}", static_cast<uint8_t>(letter));
  }
  return result + '"';
}

std::string element_text(DType dtype) {
  constexpr const char* kNames[] = {"i1", "ui8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

std::string tensor_text(const Type& type) {
  std::string text = "tensor<";
  for (const Dim& size : type.shape) text += (size.is_constant() ? to_text(size) : "?") + "x";
  return text + element_text(type.dtype) + ">";
}

std::string array_text(const Sizes& values) {
  const std::string list = to_text(values);
  return values.empty() ? "array<i64>" : message("array<i64: {}>", list.substr(1, list.size() - 2));
}

Type held(Type type) {
  if (type.dtype == DType::UInt8) type.dtype = DType::Int32;
  return type;
}

Slot Function::declare(std::string type) {
  types_.push_back(std::move(type));
  return static_cast<Slot>(types_.size()) - 1;
}

Slot Function::add(std::string type, std::string_view operation) {
  const Slot result = declare(std::move(type));
  add_all({&result, 1}, operation);
  return result;
}

void Function::add_all(std::span<const Slot> results, std::string_view operation) {
  text_.append(2 * static_cast<size_t>(depth_ + 1), ' ');
  if (!results.empty()) text_ += names(results) + " = ";
  text_ += operation;
  text_ += location.empty() ? "\n" : message(" loc({})\n", string_literal(location));
}

Slot Function::apply(std::string_view op, const std::vector<Slot>& operands, std::string_view settings,
                     const Type& type) {
  const std::string result = tensor_text(type);
  return add(result, message("{} {}{} : ({}) -> {}", op, names(operands), settings, types(operands), result));
}

Slot Function::apply_generic(std::string_view op, const std::vector<Slot>& operands, std::string_view settings,
                             const Type& type) {
  const std::string result = tensor_text(type);
  return add(result, message("\"{}\"({}) {} : ({}) -> {}", op, names(operands), settings, types(operands), result));
}

std::string Function::region(const std::function<void()>& write) {
  std::string outer = std::exchange(text_, "\n");
  ++depth_;
  write();
  text_.append(2 * static_cast<size_t>(depth_--), ' ');
  return std::exchange(text_, std::move(outer));
}

std::string Function::names(std::span<const Slot> slots) { return listed(slots, name); }

std::string Function::types(std::span<const Slot> slots) const {
  return listed(slots, [&](Slot slot) { return type(slot); });
}

std::string Function::arguments(std::span<const Slot> slots) const {
  return listed(slots, [&](Slot slot) { return name(slot) + ": " + type(slot); });
}

void Function::finish_block(std::string_view op, std::span<const Slot> slots) {
  add_all({}, slots.empty() ? std::string(op) : message("{} {} : {}", op, names(slots), types(slots)));
}

}  // namespace kiln::stablehlo
