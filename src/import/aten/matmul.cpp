#include <algorithm>

#include "import/rules.h"

namespace kiln::aten {

Value multiply_matrices(Value a, Value b) {
  Value result = matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) result = squeeze(result, {-2});
  return b.rank() == 1 ? squeeze(result, {-1}) : result;
}

namespace {

Value first_given(const AtenCall& call, std::initializer_list<std::string_view> names) {
  for (std::string_view name : names) {
    if (call.has(name)) return call.tensor(name);
  }
  fail<UnsupportedError>("it lacks an operand");
}

Results linear(const AtenCall& call) {
  const Value weight = call.tensor("weight");
  const Value result = multiply_matrices(call.self(), weight.rank() == 1 ? weight : transpose(weight));
  return call.has("bias") ? result + call.tensor("bias") : result;
}

Results add_product(const AtenCall& call) {
  const Value left = first_given(call, {"mat1", "batch1", "mat"});
  // A half-precision product may overflow before it is scaled or summed.
  const bool goes_on = call.has("alpha") || left.rank() > std::max<int>(static_cast<int>(call.result_rank()), 2);
  const DType dtype = goes_on ? widened(left.dtype()) : left.dtype();
  Value a = cast(left, dtype);
  Value b = cast(first_given(call, {"mat2", "batch2", "vec"}), dtype);
  if (a.rank() == 3 && call.result_rank() == 2) {  // addbmm's batch is more depth
    a = reshape(transpose(a, 0, 1), {a.size(1), a.size(0) * a.size(2)});
    b = reshape(b, {a.size(1), b.size(2)});
  }
  Value result = multiply_matrices(a, b);
  if (call.has("alpha")) result = result * call.operand("alpha", result.dtype());
  const Value addend = cast(call.self(), dtype);
  if (call.literal("beta") == 0) return cast(result, left.dtype());  // even a NaN in the addend is ignored
  return cast(result + (call.has("beta") ? addend * call.operand("beta", dtype) : addend), left.dtype());
}

// A few outputs at a time, since each needs a whole row of products with the second input.
Results bilinear(const AtenCall& call) {
  constexpr int64_t kFewOutputs = 4;
  constexpr int64_t kMostParts = 64;
  const Value weight = call.tensor("weight");
  const Dim outputs = weight.size(0);
  const int64_t parts =
      outputs.is_constant() ? std::clamp<int64_t>(outputs.constant() / kFewOutputs, 1, kMostParts) : 1;
  std::vector<Value> sums;
  for (int64_t part = 0; part < parts; ++part) {
    const Dim first = floor_divide(outputs * part, parts);
    const Dim count = floor_divide(outputs * (part + 1), parts) - first;
    const Value rows = reshape(slice(weight, 0, first, count), {count * weight.size(1), weight.size(2)});
    const Value halfway = reshape(multiply_matrices(call.tensor("input2"), transpose(rows)),
                                  call.tensor("input1").shape().with_before_last(1, count));
    sums.push_back(squeeze(sum(halfway * unsqueeze(call.tensor("input1"), -2), {-1}), {-1}));
  }
  return concat(sums, -1) + call.operand_or("bias", weight.dtype(), 0);
}

// What `bilinear` decomposes to: each operand gains some axes, and their product is summed over others.
Results trilinear(const AtenCall& call) {
  call.ignore({"unroll_dim"});
  const auto expanded = [&](std::string_view name, std::string_view added) {
    Value x = call.tensor(name);
    Sizes axes = call.integers(added);
    const int64_t rank = x.rank() + std::ssize(axes);
    for (int64_t& axis : axes) axis += axis < 0 ? rank : 0;
    std::ranges::sort(axes);
    for (int64_t axis : axes) x = unsqueeze(x, axis);
    return x;
  };
  return as_recorded(call, sum(expanded("i1", "expand1") * expanded("i2", "expand2") * expanded("i3", "expand3"),
                               call.integers("sumdim")));
}

constexpr ImportRule kMatmulRules[] = {
    {"linear", linear},
    in_float32("bilinear", bilinear),
    in_float32("_trilinear", trilinear),
    {"matmul mm bmm mv dot",
     [](const AtenCall& call) -> Results {
       return multiply_matrices(call.self(), first_given(call, {"other", "mat2", "vec", "tensor"}));
     }},
    {"addmm baddbmm addbmm addmv", add_product},
    {"outer",
     [](const AtenCall& call) -> Results {
       return unsqueeze(cast(call.self(), call.dtype()), 1) * call.operand("vec2", call.dtype());
     }},
    {"einsum", [](const AtenCall& call) -> Results { return einsum(call, call.tensors("tensors")); }},
};

}  // namespace

Rules matmul_rules() { return kMatmulRules; }

}  // namespace kiln::aten
