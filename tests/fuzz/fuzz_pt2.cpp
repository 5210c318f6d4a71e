// An input is a JSON object of entries, which is zipped with the right checksums, or else a whole archive.
#include "formats/json.h"
#include "fuzzing.h"
#include "kiln/compile.h"

namespace kiln::fuzzing {
namespace {

// A number stands for that many zero bytes.
std::string content_of(const Json& entry) {
  if (entry.is_number_unsigned()) return std::string(entry.get<size_t>() % (1 << 20), '\0');
  return entry.is_string() ? entry.get<std::string>() : write_json(entry);
}

std::string zipped(const Json& entries) {
  std::string files;
  std::string directory;
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    const std::string content = content_of(*entry);
    std::string fields(10, '\0');
    append(fields, checksum(content));
    for (int copy = 0; copy < 2; ++copy) append<uint32_t>(fields, content.size());
    append<uint32_t>(fields, entry.key().size());
    directory += "PK\x01\x02" + std::string(2, '\0') + fields + std::string(10, '\0');
    append<uint32_t>(directory, files.size());
    directory += entry.key();
    files += "PK\x03\x04" + fields + entry.key() + content;
  }
  std::string end = "PK\x05\x06" + std::string(8, '\0');
  append<uint32_t>(end, directory.size());
  append<uint32_t>(end, files.size());
  append<uint16_t>(end, 0);
  return files + directory + end;
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  return mutate(data, size, capacity, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view input(data, size);
  const Json entries = input.starts_with('{') ? Json::parse(input, nullptr, false) : Json();
  const std::string path = entries.is_object() ? as_file(zipped(entries)) : as_file(input);
  allowing_refusals([&] { exercise(compile_file(path, {.run = {.threads = 1}})); });
  return 0;
}

}  // namespace kiln::fuzzing
