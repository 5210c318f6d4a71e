#pragma once

#include <optional>

#include <algorithm>
#include "api/turn.h"
#include "kiln/generate.h"

namespace kiln::generation {

/// What the decoding loop calls: a program, or a model in another runtime, which must outlive this.
class LanguageModel {
 public:
  explicit LanguageModel(const Program& program) : program_(program) {}
  explicit LanguageModel(const ExternalProgram& external) : external_(&external) {}

  std::vector<MethodSpec> methods() const { return program_ ? program_->methods() : external_->methods; }
  const std::map<std::string, std::string>& metadata() const {
    return program_ ? program_->metadata() : external_->metadata;
  }
  bool has_state() const { return program_ ? detail::has_state(*program_) : static_cast<bool>(external_->reset_state); }
  void reset_state() { program_ ? program_->reset_state() : external_->reset_state(); }
  std::vector<Tensor> run(const std::string& method, std::span<const Tensor> inputs) const {
    return program_ ? program_->run(method, inputs) : external_->run(method, inputs);
  }
  std::unique_lock<std::recursive_mutex> lock_for_generation() const {
    return program_ ? detail::lock_for_generation(*program_) : std::unique_lock<std::recursive_mutex>();
  }

  /// As `detail::Turn`. An external program's owner keeps other threads out.
  class Turn {
   public:
    explicit Turn(const LanguageModel& model) : external_(model.external_) {
      if (model.program_) turn_.emplace(*model.program_);
    }

    std::vector<Tensor> run(const std::string& method, std::span<const Tensor> inputs) const {
      return turn_ ? turn_->run(method, inputs) : external_->run(method, inputs);
    }
    uint64_t state_version() const { return turn_ ? turn_->state_version() : external_->state_version(); }

   private:
    std::optional<detail::Turn> turn_;
    const ExternalProgram* external_;
  };

 private:
  std::optional<Program> program_;
  const ExternalProgram* external_ = nullptr;
};

/// Null if there is none.
inline const MethodSpec* method_named(const std::vector<MethodSpec>& methods, std::string_view name) {
  const auto found = std::ranges::find(methods, name, &MethodSpec::name);
  return found == methods.end() ? nullptr : &*found;
}

}  // namespace kiln::generation
