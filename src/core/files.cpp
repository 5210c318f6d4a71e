#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/format.h"
#include "core/interrupt.h"

namespace kiln {
namespace {

// Between two pieces, the work can be stopped.
constexpr int64_t kReadPieceBytes = int64_t{64} << 20;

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
        pread(descriptor_, static_cast<char*>(to) + done, std::min(length - done, kReadPieceBytes), offset + done);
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

}  // namespace kiln
