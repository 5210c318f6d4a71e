#include "formats/kiln_file.h"

#include <array>
#include <cstring>
#include <functional>

#include "core/checksum.h"
#include "core/elements.h"
#include "core/files.h"
#include "core/integers.h"
#include "formats/module_json.h"
#include "formats/upgrade.h"
#include "ir/verifier.h"

namespace kiln {
namespace {

// The high bit and the line endings show up a transfer that treated the file as text.
constexpr std::string_view kMagic = "\x89KILN\r\n\x1a";
constexpr int64_t kAlignment = 64;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t description_checksum;
  int64_t description_bytes;
  int64_t file_bytes;
  uint32_t tensors_checksum;
  uint32_t header_checksum;

  uint32_t own_checksum() const {
    return crc32(std::as_bytes(std::span(this, 1)).first(offsetof(Header, header_checksum)));
  }
};
static_assert(sizeof(Header) == 40);
constexpr int64_t kHeaderBytes = sizeof(Header);

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
std::span<const std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.bytes(), static_cast<size_t>(tensor.byte_size())};
}
std::string padding_after(int64_t offset) { return std::string(round_up(offset, kAlignment) - offset, '\0'); }

Header read_header(const InputFile& file) {
  const std::string& path = file.path();
  const std::string start = file.read_text(0, std::min<int64_t>(file.size(), kMagic.size()));
  require<FileError>(!start.starts_with("PK"), "'{}' is not a .kiln file. If it is a .pt2 file, compile it first.",
                     path);
  require<FileError>(!start.empty() && kMagic.starts_with(start), "'{}' is not a .kiln file.", path);
  require<FileError>(file.size() >= kHeaderBytes, "'{}' is truncated: it has only {} bytes.", path, file.size());
  const auto header = file.read_as<Header>(0);
  require<FileError>(header.header_checksum == header.own_checksum(),
                     "'{}' is damaged: its header's checksum is wrong.", path);
  require<FileError>(header.version >= 1 && header.version <= kKilnFormatVersion,
                     "'{}' has format version {}, but this release of Kiln reads up to version {}. Upgrade Kiln.", path,
                     header.version, kKilnFormatVersion);
  require<FileError>(header.file_bytes == file.size(), "'{}' is {}: it has {} bytes, but was written with {}.", path,
                     file.size() < header.file_bytes ? "truncated" : "damaged", file.size(), header.file_bytes);
  require<FileError>(header.description_bytes <= kMaxJsonBytes, "'{}' has a description beyond the limit of 1 GiB.",
                     path);
  return header;
}

std::vector<Tensor> read_tensors(const InputFile& file, const Header& header, const Json& descriptions) {
  std::vector<Tensor> tensors;
  int64_t offset = kHeaderBytes + header.description_bytes;
  uint32_t checksum = 0;
  for (const Json& description : items_of(descriptions)) {
    const DType dtype = dtype_named(description.at("dtype").get<std::string>());
    const auto shape = description.at("shape").get<Sizes>();
    checksum = crc32(bytes_of(file.read_text(offset, round_up(offset, kAlignment) - offset)), checksum);
    offset = round_up(offset, kAlignment);
    const bool is_one_value = description.value("uniform", false);
    const Sizes stored = is_one_value ? Sizes() : shape;
    file.require_range(offset, element_count(stored) * size_of(dtype));
    const Tensor tensor = Tensor::empty(dtype, stored);
    file.read(offset, tensor.byte_size(), tensor.bytes());
    tensors.push_back(is_one_value ? filled(dtype, shape, tensor.bytes()) : tensor);
    checksum = crc32(bytes_of(tensor), checksum);
    offset += tensor.byte_size();
  }
  require<FileError>(offset == file.size() && checksum == header.tensors_checksum,
                     "'{}' is damaged: the checksum of its weights is wrong.", file.path());
  return tensors;
}

void write_module(const Module& module, const std::function<void(std::span<const std::byte>)>& write) {
  std::vector<Tensor> tensors;
  Json json = module_to_json(module, tensors);
  json["tensors"] = Json::array();
  for (Tensor& tensor : tensors) {
    json["tensors"].push_back({{"dtype", name_of(tensor.dtype())}, {"shape", tensor.shape()}});
    if (tensor.byte_size() <= kAlignment || !is_uniform(tensor)) continue;
    json["tensors"].back()["uniform"] = true;
    tensor = Tensor(tensor.dtype(), {}, tensor.memory());
  }
  const std::string description = write_json(json);

  Header header{{},
                kKilnFormatVersion,
                crc32(bytes_of(description)),
                std::ssize(description),
                kHeaderBytes + std::ssize(description),
                0,
                0};
  std::ranges::copy(kMagic, header.magic.begin());
  std::vector<std::string> paddings;
  for (const Tensor& tensor : tensors) {
    paddings.push_back(padding_after(header.file_bytes));
    header.tensors_checksum = crc32(bytes_of(tensor), crc32(bytes_of(paddings.back()), header.tensors_checksum));
    header.file_bytes += std::ssize(paddings.back()) + tensor.byte_size();
  }
  header.header_checksum = header.own_checksum();

  write(std::as_bytes(std::span(&header, 1)));
  write(bytes_of(description));
  for (size_t i = 0; i < tensors.size(); ++i) {
    write(bytes_of(paddings[i]));
    write(bytes_of(tensors[i]));
  }
}

}  // namespace

FileKind kind_of_file(const std::string& path) {
  const InputFile file(path);
  const std::string start = file.read_text(0, std::min<int64_t>(file.size(), kMagic.size()));
  if (start == kMagic) return FileKind::Kiln;
  return start.starts_with("PK") ? FileKind::Zip : FileKind::Other;
}

void save_kiln_file(const Module& module, const std::string& path) {
  AtomicFile file(path);
  write_module(module, [&](std::span<const std::byte> bytes) { file.write(bytes); });
  file.commit();
}

std::string kiln_file_bytes(const Module& module) {
  std::string file;
  write_module(module, [&](std::span<const std::byte> bytes) {
    file.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });
  return file;
}

Module load_kiln_file(const std::string& path) {
  const InputFile file(path);
  const Header header = read_header(file);
  const std::string description = file.read_text(kHeaderBytes, header.description_bytes);
  require<FileError>(crc32(bytes_of(description)) == header.description_checksum,
                     "'{}' is damaged: the checksum of its graph is wrong.", path);
  try {
    const Json json = parse_json(description);
    Module module = module_from_json(json, read_tensors(file, header, json.at("tensors")));
    upgrade(module, header.version);
    verify(module);
    return module;
  } catch (const FileError&) {
    throw;
  } catch (const std::exception& error) {
    fail<FileError>("Cannot load '{}': {}", path, error.what());
  }
}

}  // namespace kiln
