#pragma once

#include <map>
#include <mutex>

#include "engine/cpu/bind.h"

namespace kiln::engine::cpu {

/// Constant weights in the forms that kernels read, made on first use and shared by every binding and method. A packing
/// that holds a whole constant exactly takes its place in the pool.
class PackedWeightCache {
 public:
  /// How all the plans so far read one constant.
  struct Uses {
    /// Whether some product with it may have more than one row.
    bool has_many_rows = false;
    /// Whether rows are taken from it, as from an embedding.
    bool is_looked_up = false;
    /// Set if it is a linear layer's [outputs, inputs], to that shape and format.
    std::optional<std::pair<Sizes, Format>> linear;
  };

  explicit PackedWeightCache(ConstantPool& constants) : constants_(constants) {}

  void survey(const Plan& plan);
  Uses uses_of(int constant) const;
  bool is_finite(int constant);

  std::byte* plain(int constant) { return constants_.pin(constant); }
  const std::byte* packed(const Array& weights, Format format, const std::shared_ptr<const kernels::Packer>& packer);
  /// What a layer works out once from its packed weights. Null if it has nothing.
  const std::byte* derived(const std::byte* packed, const kernels::Layer& layer);

 private:
  void survey(const Plan& plan, const Step& step);

  ConstantPool& constants_;
  mutable std::mutex mutex_;
  std::map<int, Uses> uses_;
  std::map<int, bool> finite_;
  std::map<std::string, std::shared_ptr<std::byte>> forms_;
};

}  // namespace kiln::engine::cpu
