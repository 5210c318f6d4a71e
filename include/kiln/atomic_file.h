#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace kiln {

/// Takes the place of `path` on `commit`, so that a failure or a kill leaves the old file whole. It writes through
/// symbolic links, keeps the old file's owner and permissions, and refuses one that is read-only. Throws FileError.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  ~AtomicFile() { discard(); }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// For a writer that needs to seek. It stays this object's own.
  int descriptor() const { return descriptor_; }

  void commit();
  /// For a file that can be made again. It waits for the disk only if a power cut could otherwise lose an old file.
  void commit_reproducible();
  /// Drops whatever has not been committed.
  void discard();

 private:
  bool open_unnamed(unsigned mode);
  void take_temporary_name(unsigned mode);
  void put_in_place(bool flushes);
  [[noreturn]] void refuse() const;

  std::string path_;
  std::string target_;
  /// Empty while the file has no name.
  std::string temporary_;
  bool replaces_ = false;
  int descriptor_ = -1;
};

}  // namespace kiln
