// Offsets and signatures follow PKWARE's APPNOTE, sections 4.3 and 4.5.3.
#include "formats/zip.h"

#include "core/checksum.h"
#include "core/format.h"
#include "core/memory.h"

namespace kiln {
namespace {

constexpr int64_t kEndRecordBytes = 22;
constexpr int64_t kZip64LocatorBytes = 20;
constexpr int64_t kDirectoryEntryBytes = 46;
constexpr int64_t kLocalHeaderBytes = 30;
constexpr int64_t kMaxCommentBytes = 0xffff;
constexpr int64_t kInZip64 = 0xffffffff;

// Replaces the fields that did not fit in 32 bits with their values from the entry's Zip64 extension.
void widen(const InputFile& file, int64_t offset, int64_t end, std::initializer_list<int64_t*> fields) {
  for (; offset + 4 <= end; offset += 4 + file.read_as<uint16_t>(offset + 2)) {
    if (file.read_as<uint16_t>(offset) != 1) continue;
    int64_t at = offset + 4;
    for (int64_t* field : fields) {
      if (*field != kInZip64) continue;
      *field = file.read_as<int64_t>(at);
      at += 8;
    }
  }
}

}  // namespace

ZipReader::ZipReader(const std::string& path) : file_(path) {
  const int64_t tail_start = std::max<int64_t>(file_.size() - kEndRecordBytes - kMaxCommentBytes, 0);
  const size_t found = file_.read_text(tail_start, file_.size() - tail_start).rfind("PK\x05\x06");
  require<FileError>(found != std::string::npos, "'{}' is truncated or damaged: its zip directory is missing.", path);
  const int64_t end_record = tail_start + static_cast<int64_t>(found);
  file_.require_range(end_record, kEndRecordBytes);
  int64_t length = file_.read_as<uint32_t>(end_record + 12);
  int64_t offset = file_.read_as<uint32_t>(end_record + 16);
  if (end_record >= kZip64LocatorBytes && file_.read_text(end_record - kZip64LocatorBytes, 4) == "PK\x06\x07") {
    const auto record = file_.read_as<int64_t>(end_record - kZip64LocatorBytes + 8);
    file_.require_range(record, 56);
    length = file_.read_as<int64_t>(record + 40);
    offset = file_.read_as<int64_t>(record + 48);
  }
  file_.require_range(offset, length);
  read_directory(offset, offset + length);
}

void ZipReader::read_directory(int64_t offset, int64_t end) {
  int64_t total = 0;
  while (offset < end) {
    require<FileError>(file_.read_text(offset, 4) == "PK\x01\x02", "'{}' is damaged: its zip directory is broken.",
                       file_.path());
    const int64_t extra = offset + kDirectoryEntryBytes + file_.read_as<uint16_t>(offset + 28);
    const int64_t comment = extra + file_.read_as<uint16_t>(offset + 30);
    Entry entry{file_.read_as<uint32_t>(offset + 42), file_.read_as<uint32_t>(offset + 24),
                file_.read_as<uint32_t>(offset + 16), file_.read_as<uint16_t>(offset + 10) != 0};
    int64_t stored = file_.read_as<uint32_t>(offset + 20);
    widen(file_, extra, comment, {&entry.size, &stored, &entry.header_offset});
    // Entries that overlapped could make a small file fill memory.
    file_.require_range(total, entry.compressed ? stored : entry.size);
    total += entry.compressed ? stored : entry.size;
    entries_[file_.read_text(offset + kDirectoryEntryBytes, extra - offset - kDirectoryEntryBytes)] = entry;
    offset = comment + file_.read_as<uint16_t>(offset + 32);
  }
}

const ZipReader::Entry& ZipReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  require<FileError>(found != entries_.end(), "'{}' is damaged: it has no entry '{}'.", file_.path(), name);
  require<FileError>(!found->second.compressed,
                     "'{}' has been compressed since PyTorch wrote it. Use the file from torch.export.save as it is.",
                     file_.path());
  return found->second;
}

std::shared_ptr<std::byte> ZipReader::read(const std::string& name) const {
  const Entry& found = entry(name);
  file_.require_range(found.header_offset, kLocalHeaderBytes);
  const int64_t start = found.header_offset + kLocalHeaderBytes + file_.read_as<uint16_t>(found.header_offset + 26) +
                        file_.read_as<uint16_t>(found.header_offset + 28);
  std::shared_ptr<std::byte> data = allocate(found.size);
  file_.read(start, found.size, data.get());
  require<FileError>(crc32({data.get(), static_cast<size_t>(found.size)}) == found.checksum,
                     "'{}' is damaged: the checksum of '{}' is wrong.", file_.path(), name);
  return data;
}

std::string ZipReader::read_text(const std::string& name) const {
  return {reinterpret_cast<const char*>(read(name).get()), static_cast<size_t>(entry(name).size)};
}

}  // namespace kiln
