#include "generate/encodings.h"

#include <algorithm>
#include <cstring>

#include "core/format.h"
#include "generate/tensors.h"

namespace kiln::generation {
namespace {

// Each has a batch of one, and the source's length on its last axis but one.
Tensor stacked(const std::vector<Tensor>& rows) {
  if (rows.size() == 1) return rows[0];
  Sizes shape = std::ranges::max(rows, {}, &Tensor::size).shape();
  require<FileError>(shape.size() >= 3 && shape[0] == 1, "encode() gives the shape {}, which cannot be batched.",
                     shape);
  const int64_t blocks = element_count({shape.begin(), shape.end() - 2});
  shape[0] = std::ssize(rows);
  Tensor batch = Tensor::zeros(rows[0].dtype(), shape);
  if (batch.size() == 0) return batch;
  const int64_t stride = batch.byte_size() / shape[0] / blocks;
  std::byte* to = batch.bytes();
  for (const Tensor& row : rows) {
    const int64_t bytes = row.byte_size() / blocks;
    for (int64_t block = 0; block < blocks; ++block, to += stride) std::memcpy(to, row.bytes() + block * bytes, bytes);
  }
  return batch;
}

std::vector<const std::byte*> sources_of(std::span<History* const> histories) {
  std::vector<const std::byte*> sources;
  for (const History* history : histories) sources.push_back(history->source.bytes());
  return sources;
}

}  // namespace

void Encodings::keep_for(std::span<History* const> histories) {
  const std::vector<const std::byte*> sources = sources_of(histories);
  if (std::erase_if(encodings_, [&](const auto& entry) { return std::ranges::count(sources, entry.first) == 0; }) > 0)
    batched_.clear();
  for (const History* history : histories) {
    const Tensor& source = history->source;
    if (encodings_.contains(source.bytes())) continue;
    const bool converts = is_floating(source.dtype()) == is_floating(source_dtype_);
    Encoding encoding{source, program_.run("encode", std::array{converts ? converted(source, source_dtype_) : source})};
    encodings_.emplace(source.bytes(), std::move(encoding));
  }
}

const std::vector<Tensor>& Encodings::batch_for(std::span<History* const> histories) {
  std::vector<const std::byte*> sources = sources_of(histories);
  if (sources == batched_) return batch_;
  batched_.clear();
  batch_.clear();
  for (size_t part = 0; part < encodings_.at(sources[0]).parts.size(); ++part) {
    std::vector<Tensor> rows;
    for (const std::byte* source : sources) rows.push_back(encodings_.at(source).parts[part]);
    batch_.push_back(stacked(rows));
  }
  batched_ = std::move(sources);
  return batch_;
}

}  // namespace kiln::generation
