#include "export/stablehlo/document.h"

#include <algorithm>
#include <cstring>

#include "core/elements.h"
#include "core/files.h"

namespace kiln::stablehlo {
namespace {

constexpr int64_t kMaxInlineBytes = 64;
constexpr size_t kAlignment = 64;

std::string hexadecimal(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string text(2 * bytes.size(), '0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    text[2 * i] = kDigits[std::to_integer<size_t>(bytes[i] >> 4)];
    text[2 * i + 1] = kDigits[std::to_integer<size_t>(bytes[i]) & 15];
  }
  return text;
}

std::span<const std::byte> bytes_of(const Tensor& value) { return {value.bytes(), value.bytes() + value.byte_size()}; }

std::string stored_type(const Tensor& value) {
  return tensor_text({Document::stored_dtype(value.dtype()), to_shape(value.shape())});
}

std::string weight_name(size_t index) { return message("weight{}", index); }

void write_resources(std::span<const Tensor> weights, AtomicFile& file) {
  constexpr size_t kChunk = 1 << 18;
  file.write("\n{-#\n  dialect_resources: {\n    builtin: {");
  for (size_t i = 0; i < weights.size(); ++i) {
    // A resource starts with its alignment.
    file.write(message("{}\n      {}: \"0x{:02X}000000", i > 0 ? "," : "", weight_name(i), kAlignment));
    const std::span<const std::byte> bytes = bytes_of(weights[i]);
    for (size_t start = 0; start < bytes.size(); start += kChunk) {
      file.write(hexadecimal(bytes.subspan(start, std::min(kChunk, bytes.size() - start))));
    }
    file.write("\"");
  }
  file.write("\n    }\n  }\n#-}\n");
}

void write_safetensors(std::span<const Tensor> weights, AtomicFile& file) {
  constexpr const char* kDTypes[] = {"I8", "I8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"};
  std::vector<std::string> entries;
  int64_t offset = 0;
  for (const Tensor& weight : weights) {
    entries.push_back(message(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", weight_name(entries.size()),
                              kDTypes[static_cast<int>(weight.dtype())], weight.shape(), offset,
                              offset + weight.byte_size()));
    offset += weight.byte_size();
  }
  std::string header = "{" + join(entries, ",") + "}";
  header.append(-(header.size() + sizeof(uint64_t)) & (kAlignment - 1), ' ');
  const uint64_t length = header.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(header);
  for (const Tensor& weight : weights) file.write(bytes_of(weight));
}

}  // namespace

std::string Document::initial_value(const Tensor& value) {
  const auto inlined = [&](int64_t count) {
    return message("dense<\"0x{}\"> : {}", hexadecimal(bytes_of(value).first(count)), stored_type(value));
  };
  if (value.size() == 0) return "dense<> : " + stored_type(value);
  if (is_uniform(value)) return inlined(size_of(value.dtype()));
  if (value.byte_size() <= kMaxInlineBytes) return inlined(value.byte_size());
  const std::string name = weight_name(weights_.size());
  weights_.push_back(value);
  return external_data_ ? message(R"(#flow.parameter.named<"model"::"{}"> : {})", name, stored_type(value))
                        : message("dense_resource<{}> : {}", name, stored_type(value));
}

Slot Document::load_constant(Function& function, const Tensor& value) {
  const auto [entry, is_new] = constants_.try_emplace(exporting::constant_key(value), "", value);
  std::string& source = entry->second.first;
  if (is_new) source = initial_value(value);
  if (source.starts_with('#')) {
    const std::string symbol = "@kiln." + weight_name(weights_.size() - 1);
    globals_ += message("  util.global private {} = {}\n", symbol, source);
    source = symbol;
  }
  const std::string type = stored_type(value);
  return function.add(type, source.starts_with('@') ? message("util.global.load immutable {} : {}", source, type)
                                                    : "stablehlo.constant " + source);
}

std::string Document::add_variable(const std::string& name, const Tensor& value) {
  std::string symbol = "@" + string_literal("kiln.state." + name);
  globals_ += message("  util.global private mutable {} = {}\n", symbol, initial_value(value));
  return symbol;
}

void Document::save(const std::string& path, const std::map<std::string, std::string>& metadata) const {
  std::vector<std::string> entries;
  for (const auto& [key, value] : metadata) {
    if (!key.empty()) entries.push_back(string_literal(key) + " = " + string_literal(value));
  }
  AtomicFile file(path);
  file.write(entries.empty() ? "module {\n"
                             : message("module attributes {{iree.reflection = {{{}}}}} {{\n", join(entries, ", ")));
  file.write(globals_);
  file.write(functions_);
  file.write("}\n");
  if (external_data_) {
    AtomicFile data(path + ".safetensors");
    write_safetensors(weights_, data);
    data.commit_reproducible();
  } else if (!weights_.empty()) {
    write_resources(weights_, file);
  }
  file.commit_reproducible();
}

}  // namespace kiln::stablehlo
