#include "formats/executorch/segments.h"

#include <array>
#include <cstring>

#include "core/format.h"
#include "core/integers.h"

namespace kiln::pte {
namespace {

// XNNPACK reads a little past the end of a tensor.
constexpr int64_t kSlack = 16;

using Lanes = std::array<uint64_t, 4>;

// Each step is a bijection of the lane for any word, so two tensors that differ in one word never collide.
uint64_t stirred(uint64_t lane, uint64_t word) {
  lane = (lane ^ word) * 0x9e3779b97f4a7c15;
  lane ^= lane >> 32;
  lane *= 0xbf58476d1ce4e5b9;
  return lane ^ lane >> 29;
}

void absorb(Lanes& lanes, const Lanes& words) {
  for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = stirred(lanes[i], words[i]);
}

}  // namespace

std::string digest_of(const Tensor& tensor) {
  constexpr int64_t kBlock = sizeof(Lanes);
  const int64_t size = tensor.byte_size();
  Lanes lanes{1, 2, 3, static_cast<uint64_t>(size)};
  int64_t done = 0;
  for (Lanes words; done + kBlock <= size; done += kBlock) {
    std::memcpy(words.data(), tensor.bytes() + done, kBlock);
    absorb(lanes, words);
  }
  Lanes rest{};
  std::memcpy(rest.data(), tensor.bytes() + done, size - done);
  absorb(lanes, rest);
  std::array<uint64_t, 2> halves{5, 6};
  for (uint64_t lane : lanes) halves = {stirred(halves[0], lane), stirred(halves[1], lane)};
  return message("{:016x}{:016x}", halves[0], halves[1]);
}

uint32_t Segments::add() {
  segments_.emplace_back();
  return segments_.size() - 1;
}

uint32_t Segments::append(uint32_t segment, const Tensor& tensor) {
  Segment& growing = segments_[segment];
  growing.offsets.push_back(round_up(growing.bytes, kSlack));
  growing.bytes = round_up(growing.bytes, kSlack) + tensor.byte_size() + kSlack;
  growing.parts.push_back(tensor);
  return growing.parts.size() - 1;
}

uint32_t Segments::add_part(uint32_t segment, const Tensor& tensor) {
  const auto [entry, is_new] = parts_.try_emplace({segment, digest_of(tensor)});
  if (is_new) entry->second = append(segment, tensor);
  return entry->second;
}

uint32_t Segments::add_alone(const Tensor& tensor, const std::string& digest) {
  const auto [entry, is_new] = alone_.try_emplace(digest);
  if (is_new) append(entry->second = add(), tensor);
  return entry->second;
}

Sizes Segments::starts() const {
  Sizes starts{0};
  for (const Segment& segment : segments_) starts.push_back(round_up(starts.back() + segment.bytes, kAlignment));
  return starts;
}

void Segments::write(AtomicFile& file) const {
  const Sizes start = starts();
  int64_t written = 0;
  for (size_t index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    for (size_t part = 0; part < segment.parts.size(); ++part) {
      const Tensor& tensor = segment.parts[part];
      const int64_t offset = start[index] + static_cast<int64_t>(segment.offsets[part]);
      file.write(std::string(offset - written, '\0'));
      file.write({tensor.bytes(), static_cast<size_t>(tensor.byte_size())});
      written = offset + tensor.byte_size();
    }
  }
  file.write(std::string(start.back() - written, '\0'));
}

}  // namespace kiln::pte
