// An input is a description, which gets tensors and a header with the right checksums, or else a whole file.
#include "core/elements.h"
#include "formats/json.h"
#include "formats/kiln_file.h"
#include "fuzzing.h"

namespace kiln::fuzzing {
namespace {

constexpr size_t kHeaderBytes = 40;

std::string tensors_for(std::string_view description) {
  std::string bytes;
  try {
    const size_t list = description.rfind("\"tensors\":");
    const Json tail = parse_json("{" + std::string(description.substr(list)));
    for (const Json& item : tail.at("tensors")) {
      const Sizes shape = item.value("uniform", false) ? Sizes() : item.at("shape").get<Sizes>();
      std::vector<double> values(element_count(shape));
      for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>((i + 1) % 2);
      const Tensor tensor = tensor_of(dtype_named(item.at("dtype").get<std::string>()), shape, values);
      bytes.append(-(kHeaderBytes + description.size() + bytes.size()) % 64, '\0');
      bytes.append(reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size());
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the loader must refuse it too
  }
  return bytes;
}

std::string file_for(std::string_view description) {
  const std::string tensors = tensors_for(description);
  std::string bytes = "\x89KILN\r\n\x1a";
  append<uint32_t>(bytes, description.size() % 4 == 0 ? 1 : kKilnFormatVersion);  // some go through the upgrade
  append(bytes, checksum(description));
  append<uint64_t>(bytes, description.size());
  append<uint64_t>(bytes, kHeaderBytes + description.size() + tensors.size());
  append(bytes, checksum(tensors));
  append(bytes, checksum(bytes));
  return bytes.append(description).append(tensors);
}

std::string with_header_checksum(std::string_view file) {
  if (file.size() < kHeaderBytes) return std::string(file);
  std::string bytes(file.substr(0, kHeaderBytes - 4));
  append(bytes, checksum(bytes));
  return bytes.append(file.substr(kHeaderBytes));
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  return mutate(data, size, capacity, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view input(data, size);
  allowing_refusals([&] {
    const std::string path = as_file(input.starts_with('{') ? file_for(input) : with_header_checksum(input));
    std::visit([](const auto& loaded) { exercise(loaded); }, load(path, {1, size % 4 != 0, size % 3 == 0}));
  });
  return 0;
}

}  // namespace kiln::fuzzing
