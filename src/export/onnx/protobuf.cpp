#include "export/onnx/protobuf.h"

namespace kiln::onnx {
namespace {

enum WireType : uint8_t { kVarint = 0, kSized = 2, kFixed32 = 5 };

constexpr int64_t kMaxCopiedBytes = 4096;

}  // namespace

void Message::append(std::string_view bytes) {
  if (pieces_.empty() || !std::holds_alternative<std::string>(pieces_.back())) pieces_.emplace_back();
  std::get<std::string>(pieces_.back()) += bytes;
  size_ += std::ssize(bytes);
}

void Message::append_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  append(bytes + static_cast<char>(value));
}

void Message::start_sized(int field, int64_t size) {
  append_varint(field << 3 | kSized);
  append_varint(size);
}

Message& Message::integer(int field, int64_t value) {
  append_varint(field << 3 | kVarint);
  append_varint(value);
  return *this;
}

Message& Message::real(int field, float value) {
  append_varint(field << 3 | kFixed32);
  append({reinterpret_cast<const char*>(&value), sizeof value});
  return *this;
}

Message& Message::text(int field, std::string_view value) {
  start_sized(field, std::ssize(value));
  append(value);
  return *this;
}

Message& Message::bytes(int field, const Tensor& value) {
  if (value.byte_size() <= kMaxCopiedBytes)
    return text(field, {value.data<char>(), static_cast<size_t>(value.byte_size())});
  start_sized(field, value.byte_size());
  pieces_.emplace_back(value);
  size_ += value.byte_size();
  return *this;
}

Message& Message::nested(int field, const Message& value) {
  start_sized(field, value.size_);
  for (const auto& piece : value.pieces_) {
    if (const auto* bytes = std::get_if<std::string>(&piece)) {
      append(*bytes);
    } else {
      pieces_.push_back(piece);
      size_ += std::get<Tensor>(piece).byte_size();
    }
  }
  return *this;
}

void Message::write_to(AtomicFile& file) const {
  for (const auto& piece : pieces_) {
    if (const auto* tensor = std::get_if<Tensor>(&piece)) {
      file.write(std::span(tensor->bytes(), tensor->byte_size()));
    } else {
      file.write(std::get<std::string>(piece));
    }
  }
}

}  // namespace kiln::onnx
