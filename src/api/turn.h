#pragma once

#include <mutex>

#include "kiln/program.h"

namespace kiln::detail {

/// One turn at a program's state for several calls, so that no other call comes between them.
class Turn {
 public:
  explicit Turn(const Program& program);

  std::vector<Tensor> run(std::string_view method, std::span<const Tensor> inputs) const;
  /// Moves on whenever the state may have changed.
  uint64_t state_version() const;

 private:
  ProgramParts& parts_;
  std::unique_lock<std::mutex> lock_;
};

/// Keeps generations on one program apart. Its other calls go on between their steps.
std::unique_lock<std::recursive_mutex> lock_for_generation(const Program& program);

/// Whether the model keeps anything between calls, besides the seed of its random operators.
bool has_state(const Program& program);

}  // namespace kiln::detail
