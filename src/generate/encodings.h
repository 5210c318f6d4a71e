#pragma once

#include "generate/predictor.h"

namespace kiln::generation {

/// What `encode` makes of each source: the encoder's result, and the keys and values for cross-attention.
class Encodings {
 public:
  Encodings(LanguageModel program, DType source_dtype) : program_(std::move(program)), source_dtype_(source_dtype) {}

  /// Encodes the sources that are new, and forgets those that no history has.
  void keep_for(std::span<History* const> histories);
  /// With a row for each history. Shorter sources are padded with zeros.
  const std::vector<Tensor>& batch_for(std::span<History* const> histories);

 private:
  struct Encoding {
    /// Held so that its address stays its own.
    Tensor source;
    std::vector<Tensor> parts;
  };

  LanguageModel program_;
  DType source_dtype_;
  std::map<const std::byte*, Encoding> encodings_;
  std::vector<const std::byte*> batched_;
  std::vector<Tensor> batch_;
};

}  // namespace kiln::generation
