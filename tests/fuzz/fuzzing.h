#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "kiln/trainer.h"

namespace kiln::fuzzing {

/// The path of a file in memory with these contents, until the next call.
std::string as_file(std::string_view bytes);

/// A refusal, or a lack of memory or time, ends the work quietly. Any other exception is a finding.
void allowing_refusals(const std::function<void()>& work);

/// Calls each method that is small enough, so that the sanitizers see the kernels on whatever the verifier let through.
void exercise(const Program& program);
void exercise(const Trainer& trainer);

/// A custom mutator's body. JSON stays JSON, since the parser would refuse nearly every change of a byte.
size_t mutate(uint8_t* data, size_t size, size_t capacity, unsigned seed);

template <class T>
void append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

uint32_t checksum(std::string_view bytes);

}  // namespace kiln::fuzzing
