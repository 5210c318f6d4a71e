#pragma once

#include <string>
#include <variant>
#include <vector>

#include "core/files.h"
#include "kiln/tensor.h"

namespace kiln::onnx {

/// A message in the Protocol Buffers wire format. It refers to its tensors, so nesting never copies their bytes.
class Message {
 public:
  Message& integer(int field, int64_t value);
  Message& real(int field, float value);
  Message& text(int field, std::string_view value);
  Message& bytes(int field, const Tensor& value);
  Message& nested(int field, const Message& value);

  int64_t size() const { return size_; }
  void write_to(AtomicFile& file) const;

 private:
  void append(std::string_view bytes);
  void append_varint(uint64_t value);
  void start_sized(int field, int64_t size);

  std::vector<std::variant<std::string, Tensor>> pieces_;
  int64_t size_ = 0;
};

}  // namespace kiln::onnx
