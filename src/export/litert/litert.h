#pragma once

#include "export/common/lowering.h"
#include "ir/module.h"

namespace kiln::litert {

/// The dtype that a value has between operators: most of LiteRT's kernels take none narrower.
constexpr DType held(DType dtype) {
  return dtype == DType::Bool ? dtype : std::max(dtype, is_floating(dtype) ? DType::Float32 : DType::Int32);
}

/// Leaves only the operators, and the dtypes of each, that LiteRT has built in.
std::optional<Value> lower_node(const Rewriting& at);

/// Whether a convolution or pool is padded just as LiteRT's "same" would do it.
bool is_padded_same(Value layer);

/// Merges axes until no operator sees more than LiteRT's kernels can take.
Graph limit_ranks(const Graph& graph);

/// A signature for each method. State lives in resource variables, which the signatures share.
void write(const Module& module, const std::string& path);

}  // namespace kiln::litert
