#include "kiln/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/xattr.h>
#endif

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/checksum.h"
#include "core/format.h"
#include "core/interrupt.h"

namespace kiln {
namespace {

// Between two pieces, the work can be stopped.
constexpr size_t kPieceBytes = size_t{64} << 20;
constexpr int kMaxLinks = 40;

// Unlike std::filesystem::canonical, it also follows a link whose target does not exist yet.
std::filesystem::path followed(std::filesystem::path path) {
  std::error_code is_no_link;
  for (int links = 0; links < kMaxLinks; ++links) {
    const std::filesystem::path next = std::filesystem::read_symlink(path, is_no_link);
    if (is_no_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

std::string path_of(int descriptor) { return message("/proc/self/fd/{}", descriptor); }

bool link_to(int descriptor, const std::string& name) {
  return linkat(AT_FDCWD, path_of(descriptor).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

bool has_name(int descriptor, const std::string& name) {
  struct stat opened = {};
  struct stat named = {};
  return fstat(descriptor, &opened) == 0 && lstat(name.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

// A writer locks its temporary file, so one that can be locked was left by a writer that was killed.
void remove_if_abandoned(const std::string& name) {
  const int descriptor = open(name.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 && has_name(descriptor, name)) unlink(name.c_str());
  close(descriptor);
}

void copy_permissions([[maybe_unused]] const std::string& from, const struct stat& status, int to) {
  const bool keeps_group =
      fchown(to, status.st_uid, status.st_gid) == 0 || fchown(to, static_cast<uid_t>(-1), status.st_gid) == 0;
#ifdef __linux__
  constexpr const char* kAcl = "system.posix_acl_access";
  std::string acl(size_t{1} << 16, '\0');
  const ssize_t size = getxattr(from.c_str(), kAcl, acl.data(), acl.size());
  size > 0 ? fsetxattr(to, kAcl, acl.data(), size, 0) : fremovexattr(to, kAcl);
#endif
  // Another group gets no more than everyone had.
  fchmod(to, status.st_mode & (keeps_group ? 0777 : 0707 | (status.st_mode & 07) << 3));
}

}  // namespace

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)), target_(followed(path_)) {
  struct stat status = {};
  replaces_ = stat(path_.c_str(), &status) == 0;
  if (!replaces_ && errno != ENOENT) refuse();
  require<FileError>(!replaces_ || S_ISREG(status.st_mode), "Cannot write '{}': it is not a regular file.", path_);
  if (replaces_ && faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) != 0) refuse();
  const unsigned mode = replaces_ ? 0600 : 0666;
  if (!open_unnamed(mode)) take_temporary_name(mode);
  if (replaces_) copy_permissions(target_, status, descriptor_);
}

// A file with no name goes with its process, however that ends. Not every file system has them.
bool AtomicFile::open_unnamed([[maybe_unused]] unsigned mode) {
#ifdef O_TMPFILE
  const std::filesystem::path folder = std::filesystem::path(target_).replace_filename(".");
  descriptor_ = open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  if (descriptor_ < 0) return false;
  if (access(path_of(descriptor_).c_str(), F_OK) == 0 && flock(descriptor_, LOCK_EX) == 0) return true;
  discard();
#endif
  return false;
}

// The name depends on the target alone, so that the next writer finds what a killed one left.
void AtomicFile::take_temporary_name(unsigned mode) {
  const std::filesystem::path target = target_;
  const std::string own = target.filename();
  const bool is_open = descriptor_ >= 0;
  for (int writer = 0; temporary_.empty(); ++writer) {
    const std::string name =
        target.parent_path() / message(".kiln-{:08x}-{}.tmp", crc32(std::as_bytes(std::span(own))), writer);
    remove_if_abandoned(name);
    if (!is_open) descriptor_ = open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (is_open ? !link_to(descriptor_, name) : descriptor_ < 0) {
      if (errno != EEXIST) refuse();
      continue;
    }
    flock(descriptor_, LOCK_EX);
    if (is_open || has_name(descriptor_, name)) {
      temporary_ = name;
    } else {
      discard();  // another writer swept it away before it was locked
    }
  }
}

void AtomicFile::discard() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
  if (descriptor_ >= 0) close(descriptor_);
  temporary_.clear();
  descriptor_ = -1;
}

void AtomicFile::refuse() const {
  fail<FileError>("Cannot write '{}': {}.", path_, std::generic_category().message(errno));
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    stop_if_asked();
    const ssize_t count = ::write(descriptor_, bytes.data(), std::min(bytes.size(), kPieceBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse();
    bytes = bytes.subspan(count);
  }
}

void AtomicFile::commit() { put_in_place(true); }

void AtomicFile::commit_reproducible() { put_in_place(replaces_); }

void AtomicFile::put_in_place(bool flushes) {
  // Short of a flush, closing is where a network file system reports a failed write.
  if ((flushes ? fsync(descriptor_) : close(dup(descriptor_))) != 0) refuse();
  if (!temporary_.empty() || !link_to(descriptor_, target_)) {
    if (temporary_.empty()) take_temporary_name(0);  // a link cannot replace a file
    if (rename(temporary_.c_str(), target_.c_str()) != 0) refuse();
    temporary_.clear();
  }
  discard();
}

}  // namespace kiln
