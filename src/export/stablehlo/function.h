#pragma once

#include "export/common/emitter.h"

// The text of one MLIR function.
namespace kiln::stablehlo {

using exporting::Slot;

/// A string literal, whatever bytes it holds.
std::string string_literal(std::string_view text);
std::string element_text(DType dtype);
std::string tensor_text(const Type& type);
/// "array<i64: 1, 2>"
std::string array_text(const Sizes& values);

/// The type that a value has inside a function. IREE knows unsigned types only in some dialects, so uint8 is wider.
Type held(Type type);

class Function {
 public:
  /// An argument of the function or of a region.
  Slot declare(std::string type);
  /// "%n = <operation>"
  Slot add(std::string type, std::string_view operation);
  /// An operation that gives several results, or none.
  void add_all(std::span<const Slot> results, std::string_view operation);
  /// "<op> %a, %b<settings> : (a's type, b's type) -> type"
  Slot apply(std::string_view op, const std::vector<Slot>& operands, std::string_view settings, const Type& type);
  /// The same in MLIR's generic form, for an operator with no shorter one.
  Slot apply_generic(std::string_view op, const std::vector<Slot>& operands, std::string_view settings,
                     const Type& type);
  /// The lines that `write` adds, taken out to become the body of a region.
  std::string region(const std::function<void()>& write);

  static std::string name(Slot slot) { return message("%v{}", slot); }
  const std::string& type(Slot slot) const { return types_[slot]; }
  static std::string names(std::span<const Slot> slots);
  std::string types(std::span<const Slot> slots) const;
  /// "%a: a's type, %b: b's type"
  std::string arguments(std::span<const Slot> slots) const;
  /// "<op> %a, %b : a's type, b's type"
  void finish_block(std::string_view op, std::span<const Slot> slots);

  /// The name of the module that the operations added from now on come from.
  std::string location;

 private:
  std::vector<std::string> types_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace kiln::stablehlo
