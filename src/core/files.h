#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kiln/atomic_file.h"

namespace kiln {

static_assert(std::endian::native == std::endian::little, "Kiln's file readers assume a little-endian machine");

/// A regular file, read by copying: a mapping would change or fault if someone overwrote the file later.
class InputFile {
 public:
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Throws FileError unless these bytes lie inside the file.
  void require_range(int64_t offset, int64_t length) const;
  void read(int64_t offset, int64_t length, void* to) const;
  std::string read_text(int64_t offset, int64_t length) const;

  template <class T>
  T read_as(int64_t offset) const {
    T value{};
    read(offset, sizeof(T), &value);
    return value;
  }

 private:
  std::string path_;
  int descriptor_;
  int64_t size_ = 0;
};

}  // namespace kiln
