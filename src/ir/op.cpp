#include "ir/op.h"

#include "ir/expansions.h"
#include "ir/fourier.h"
#include "ir/linalg.h"
#include "ir/resize.h"
#include "ir/sampling.h"
#include "ir/shape_rules.h"
#include "ir/subgraphs.h"

namespace kiln {
namespace {

using enum OpKind;
using enum Trait;
constexpr int kAny = 1 << 20;

constexpr OpInfo kOps[] = {
#define KILN_OP(op, name, kind, traits, least, most, ...) {name, kind, traits, least, most, rules::__VA_ARGS__},
#include "ir/op_table.h"
#undef KILN_OP
};

// Older files hold these.
constexpr std::pair<std::string_view, Op> kFormerNames[] = {
    {"suppress", Op::NonMaxSuppression}, {"silu_slope", Op::SiluGrad}, {"gelu_slope", Op::GeluGrad}};

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

Op op_named(std::string_view name) {
  for (size_t index = 0; index < std::size(kOps); ++index) {
    if (kOps[index].name == name) return static_cast<Op>(index);
  }
  for (const auto& [former, op] : kFormerNames) {
    if (former == name) return op;
  }
  fail<UnsupportedError>("This release of Kiln has no operator '{}'.", name);
}

Type infer_type(Op op, std::span<const Type* const> operands, const Attributes& attributes) {
  try {
    require<ShapeError>(std::ssize(operands) >= info(op).min_operands && std::ssize(operands) <= info(op).max_operands,
                        "wrong number of operands");
    Type type = info(op).infer({operands, attributes});
    require<ShapeError>(type.rank() <= kMaxRank, "the result passes the limit of {} dimensions", kMaxRank);
    Dim elements = 1;
    for (const Dim& size : type.shape) {
      require<ShapeError>(!size.is_real() && may_be_at_most(0, size), "the result has the size {}", size);
      if (size.is_constant() && size != 0) elements = elements * size;
    }
    require<ShapeError>(elements.constant() <= kMaxElements, "the result passes the limit of 2^40 elements");
    return type;
  } catch (const ShapeError& error) {
    std::vector<std::string> types;
    for (const Type* operand : operands) types.push_back(to_text(*operand));
    fail<ShapeError>("{}({}): {}", op, join(types, ", "), error.what());
  }
}

}  // namespace kiln
