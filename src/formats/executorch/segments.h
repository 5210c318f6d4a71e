#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/files.h"
#include "kiln/tensor.h"

namespace kiln::pte {

/// 128 bits of the tensor's bytes, in hexadecimal. It tells honest weights apart, and is no defence against forgery.
std::string digest_of(const Tensor& tensor);

/// The data that follows a program's flatbuffer. It holds on to the tensors, and copies none.
class Segments {
 public:
  static constexpr int64_t kAlignment = 128;

  struct Segment {
    std::vector<Tensor> parts;
    /// Of each part, within the segment.
    std::vector<uint64_t> offsets;
    int64_t bytes = 0;
  };

  /// A new, empty segment's index.
  uint32_t add();
  /// The part's index in that segment. If the segment already has these bytes, it is their index.
  uint32_t add_part(uint32_t segment, const Tensor& tensor);
  /// The index of a segment that holds only these bytes, which have this digest.
  uint32_t add_alone(const Tensor& tensor, const std::string& digest);

  const std::vector<Segment>& all() const { return segments_; }
  /// Where each segment starts, and then where the last one ends.
  Sizes starts() const;
  void write(AtomicFile& file) const;

 private:
  uint32_t append(uint32_t segment, const Tensor& tensor);

  std::vector<Segment> segments_;
  std::map<std::pair<uint32_t, std::string>, uint32_t> parts_;
  std::map<std::string, uint32_t> alone_;
};

}  // namespace kiln::pte
