// The quantised kernels that only ExecuTorch has. Those that PyTorch has too go through its import rules.
#include "import/executorch/calls.h"
#include "ir/quantized.h"

namespace kiln::pte {
namespace {

// One for each row of a matrix, or for each group of a row.
kiln::Value by_row(kiln::Value parameters) {
  if (parameters.rank() == 1) parameters = unsqueeze(parameters, 1);
  return parameters.dtype() == DType::BFloat16 ? parameters : cast(parameters, DType::Float32);
}

// The narrow tables hold each number with half its range added: 4-bit ones high half first, 2-bit ones lowest first.
kiln::Value as_int4(kiln::Value table, int bits) {
  require<UnsupportedError>(table.op() == Op::Constant, "The program computes a table of {}-bit numbers.", bits);
  require<FileError>(table.dtype() == DType::UInt8, "a table of {}-bit numbers is {}", bits, table.dtype());
  const Tensor& stored = table.attributes().tensor("value");
  const Tensor result = Tensor::empty(DType::UInt8, {stored.shape()[0], stored.shape()[1] * 4 / bits});
  const auto pair = [bits](int first, int second) {
    const int half = 1 << (bits - 1);
    return static_cast<uint8_t>(((first - half) & 15) | ((second - half) & 15) << 4);
  };
  auto* to = result.data<uint8_t>();
  for (const int byte : std::span(stored.data<uint8_t>(), stored.size())) {
    if (bits == 4) {
      *to++ = pair(byte >> 4, byte & 15);
    } else {
      *to++ = pair(byte & 3, byte >> 2 & 3);
      *to++ = pair(byte >> 4 & 3, byte >> 6);
    }
  }
  return constant(table.graph(), result);
}

kiln::Value weights_of(const KernelCall& call, int bits) {
  const kiln::Value stored = call.tensor("weight");
  require<FileError>(stored.rank() == 2, "the weights of {} are no matrix", call.name());
  std::optional<kiln::Value> zero_points;
  if (call.has("weight_zero_points")) zero_points = by_row(call.tensor("weight_zero_points"));
  return dequantize(bits < 8 ? as_int4(stored, bits) : stored, bits < 8 ? Format::Int4 : format_of(stored.dtype()),
                    by_row(call.tensor("weight_scales")), zero_points);
}

kiln::Value quantized_sum(const KernelCall& call) {
  Graph& graph = call.machine.graph();
  const auto number = [&](const std::string& name) { return scalar(graph, DType::Float32, call.number(name)); };
  const auto reals = [&](const std::string& name) {
    const kiln::Value numbers = call.tensor(name);
    return dequantize(numbers, format_of(numbers.dtype()), number(name + "_scale"), number(name + "_zero_point"));
  };
  const DType dtype = call.tensor("a").dtype();
  const kiln::Value sum =
      quantize(reals("a") + reals("b"), format_of(dtype), number("out_scale"), number("out_zero_point"));
  return minimum(maximum(sum, call.number("out_quant_min")), call.number("out_quant_max"));
}

}  // namespace

std::optional<kiln::Value> quantized_kernel(const KernelCall& call) {
  const std::string name = call.name();
  if (name == "add") return quantized_sum(call);
  if (name.starts_with("mixed_")) {
    const kiln::Value weights = weights_of(call, 8);
    return matmul(cast(call.tensor("input"), DType::Float32), name == "mixed_mm" ? weights : transpose(weights));
  }
  if (!name.starts_with("embedding_")) return std::nullopt;
  const kiln::Value table = weights_of(call, name == "embedding_byte" ? 8 : (name == "embedding_4bit" ? 4 : 2));
  return take(table, check_index(cast(call.tensor("indices"), DType::Int64), table.size(0), false, "index"), 0);
}

}  // namespace kiln::pte
