#pragma once

#include "ir/module.h"

// The .kiln file, which docs/file-format.md describes.
namespace kiln {

constexpr uint32_t kKilnFormatVersion = 2;

enum class FileKind : uint8_t { Kiln, Zip, Other };

/// Judged by the first bytes, never by the suffix.
FileKind kind_of_file(const std::string& path);

/// Writes atomically.
void save_kiln_file(const Module& module, const std::string& path);
/// What that would write.
std::string kiln_file_bytes(const Module& module);

/// Checks the checksums and verifies the graphs. Throws FileError.
Module load_kiln_file(const std::string& path);

}  // namespace kiln
