#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "core/format.h"
#include "core/interrupt.h"

namespace kiln {
namespace {

// Between two pieces, the work can be stopped.
constexpr int64_t kPieceBytes = int64_t{64} << 20;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail<FileError>("Cannot open '{}': {}.", path_, last_error());
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail<FileError>("Cannot read '{}': it is not a regular file.", path_);
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::require_range(int64_t offset, int64_t length) const {
  require<FileError>(offset >= 0 && length >= 0 && offset <= size_ && length <= size_ - offset,
                     "'{}' is truncated or damaged: it refers to data beyond its {} bytes.", path_, size_);
}

void InputFile::read(int64_t offset, int64_t length, void* to) const {
  require_range(offset, length);
  for (int64_t done = 0; done < length;) {
    stop_if_asked();
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(to) + done, std::min(length - done, kPieceBytes), offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail<FileError>("Cannot read '{}': {}.", path_, count == 0 ? "it shrank" : last_error());
    done += count;
  }
}

std::string InputFile::read_text(int64_t offset, int64_t length) const {
  require_range(offset, length);
  std::string text(length, '\0');
  read(offset, length, text.data());
  return text;
}

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)), target_(path_) {
  struct stat status = {};
  replaces_ = stat(path_.c_str(), &status) == 0;
  if (replaces_) {
    require<FileError>(S_ISREG(status.st_mode), "Cannot write '{}': it is not a regular file.", path_);
    std::error_code ignored;
    const auto resolved = std::filesystem::canonical(path_, ignored);  // write through a link, not over it
    if (!resolved.empty()) target_ = resolved;
  }
  temporary_ = std::filesystem::path(target_).replace_filename(message(".kiln-{:08x}.tmp", std::random_device()()));
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) refuse();
  if (replaces_) fchmod(descriptor_, status.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(temporary_.c_str());
}

void AtomicFile::refuse() const { fail<FileError>("Cannot write '{}': {}.", path_, last_error()); }

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    stop_if_asked();
    const ssize_t count = ::write(descriptor_, bytes.data(), std::min<size_t>(bytes.size(), kPieceBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse();
    bytes = bytes.subspan(count);
  }
}

void AtomicFile::commit() { put_in_place(true); }

void AtomicFile::commit_reproducible() { put_in_place(replaces_); }

void AtomicFile::put_in_place(bool flushes) {
  // Short of a flush, closing is where a network file system reports a failed write.
  const int status = flushes ? fsync(descriptor_) : close(dup(descriptor_));
  if (status != 0 || rename(temporary_.c_str(), target_.c_str()) != 0) refuse();
  close(descriptor_);
  descriptor_ = -1;
}

}  // namespace kiln
