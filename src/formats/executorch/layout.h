#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <span>

#include "formats/executorch/program.h"

// What the reader and the writer of .pte files share.
namespace kiln::pte {

/// Lies in the flatbuffer, straight after the root's offset and the identifier.
struct FileHeader {
  static constexpr int64_t kOffset = 8;

  std::array<char, 4> magic{'e', 'h', '0', '0'};
  uint32_t header_bytes = sizeof(FileHeader);
  uint64_t program_bytes = 0;
  uint64_t segments_offset = 0;
  uint64_t segments_bytes = 0;
};

/// The file's number for a dtype, which is also how kernels are told one.
int8_t code_of(DType dtype);
std::optional<DType> dtype_with_code(int64_t code);

/// A run of a file's bytes, as a row of uint8 that keeps them alive.
using Bytes = Tensor;

/// Throws FileError unless the part lies inside the whole.
Bytes part_of(const Bytes& whole, uint64_t offset, uint64_t size);
/// A tensor over the first of these bytes.
Tensor tensor_in(const Bytes& bytes, DType dtype, const Sizes& shape);

/// The FlatBuffers verifier checks only that a list starts on a multiple of four bytes, too few for wide numbers.
template <class Vector>
auto number_at(const Vector& vector, size_t index) {
  typename Vector::value_type number;
  std::memcpy(&number, vector.Data() + index * sizeof(number), sizeof(number));
  return number;
}

template <class Vector>
Sizes sizes_in(const Vector* vector) {
  Sizes sizes(vector == nullptr ? 0 : vector->size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = number_at(*vector, i);
  return sizes;
}

template <class Number, class From>
std::vector<Number> narrowed(const std::vector<From>& numbers) {
  return {numbers.begin(), numbers.end()};
}

/// Stores a constant among the program's named segments, and returns its key. The runtime may keep its packed form
/// under that key, so `use` says all that packing depends on.
using ConstantNamer = std::function<std::string(const Tensor& constant, const std::string& use)>;
std::vector<uint8_t> encode_payload(const xnn::Graph& graph, const ConstantNamer& name);

/// Throws FileError if it is damaged, and UnsupportedError if it is beyond `xnn::Graph`.
xnn::Graph decode_payload(const Bytes& payload, const std::function<Bytes(const std::string& key)>& named);

/// Starts an XNNPACK payload.
#pragma pack(push, 1)
struct PayloadHeader {
  uint32_t zero = 0;
  std::array<char, 4> magic{'X', 'H', '0', '0'};
  uint16_t header_bytes = sizeof(PayloadHeader);
  uint32_t graph_offset = 0;
  uint32_t graph_bytes = 0;
  uint32_t data_offset = 0;
  uint64_t data_bytes = 0;
};
#pragma pack(pop)

constexpr uint32_t kNoValue = 0xffffffff;
constexpr uint32_t kInputRole = 1;
constexpr uint32_t kOutputRole = 2;

}  // namespace kiln::pte
