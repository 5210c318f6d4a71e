#pragma once

#include "engine/plan/planner.h"

namespace kiln::engine {

struct StepTime {
  const Step* step;
  std::string kernel;
  Sizes shape;
  double flops;
  double seconds;
};

/// A plan at one set of sizes, with kernels chosen and every buffer placed. Any number of threads may run it at once.
class BoundPlan {
 public:
  BoundPlan() = default;
  virtual ~BoundPlan() = default;
  BoundPlan(const BoundPlan&) = delete;
  BoundPlan& operator=(const BoundPlan&) = delete;

  /// Adds each step's time to `times`, unless that is null.
  virtual std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<const Tensor> state,
                                  std::vector<StepTime>* times) const = 0;
};

/// A device: it says which steps it supports, binds them to sizes, and owns their memory. One serves one engine.
class Backend : public Support {
 public:
  virtual std::string name() const = 0;
  virtual int threads() const = 0;

  /// Told of each plan as it is made, so that it can pick one form of a constant for all its readers.
  virtual void survey(const Plan& plan) = 0;
  /// The plan and the back end must outlive the result.
  virtual std::unique_ptr<const BoundPlan> bind(const Plan& plan, SymbolValues symbols) = 0;
  /// Fills `to` from another layout of its shape.
  virtual void copy(const Tensor& from, const Sizes& from_strides, const Tensor& to, const Sizes& to_strides) const = 0;

  ConstantPool& constants() { return constants_; }

 private:
  ConstantPool constants_;
};

}  // namespace kiln::engine
