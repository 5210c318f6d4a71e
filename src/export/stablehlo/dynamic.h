#pragma once

#include "export/stablehlo/function.h"

// IREE takes few of StableHLO's dynamic operators, so what depends on a size is written in the dialects below it.
namespace kiln::stablehlo {

/// Gives a size as an i64.
using SizeSource = std::function<Slot(const Dim&)>;

/// An iota, a view, a pad or a take; nothing for the operators whose StableHLO form takes dynamic sizes.
std::optional<Slot> write_dynamic(Function& function, Value x, std::span<const Slot> operands, const SizeSource& size);

/// Tells IREE the sizes of a value that it cannot work them out for.
Slot write_sizes_of(Function& function, Slot x, const Shape& shape, const SizeSource& size);

/// Integer arithmetic on sizes, as plain numbers, which the host works out with no call to the device.
Slot write_scalar(Function& function, Value x, std::span<const Slot> operands);

/// Fails the call unless the i64 `number` is zero. Unlike an assertion, no level of optimisation strips it.
void write_check(Function& function, Slot number, std::string_view complaint);

}  // namespace kiln::stablehlo
