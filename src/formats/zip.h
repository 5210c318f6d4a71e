#pragma once

#include <map>
#include <memory>

#include "core/files.h"

namespace kiln {

/// Reads a zip archive whose entries are stored uncompressed, as PyTorch writes them. Throws FileError.
class ZipReader {
 public:
  struct Entry {
    int64_t header_offset;
    int64_t size;
    uint32_t checksum;
    bool compressed;
  };

  explicit ZipReader(const std::string& path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Entry& entry(const std::string& name) const;

  /// Both check the entry's checksum.
  std::shared_ptr<std::byte> read(const std::string& name) const;
  std::string read_text(const std::string& name) const;

 private:
  void read_directory(int64_t offset, int64_t end);

  InputFile file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace kiln
