#pragma once

#include "kernels/gemm/contraction.h"

namespace kiln::kernels {

struct RecurrenceShape {
  Cell cell;
  int64_t steps;
  int64_t batch;
  int64_t width;
  /// The weights' strides, from one gate's unit to the next and from one hidden unit to the next.
  int64_t gate_stride;
  int64_t hidden_stride;
};

/// All but the weights are dense, with the shapes that the graph's `recurrence` and `recurrence_grad` give them.
struct RecurrenceCall {
  const float* from_inputs;
  Weights weights;
  float* states;
  std::byte* scratch;
};

/// A recurrent layer, or the way back through it. Its weights are packed once for all the steps.
class Recurrence {
 public:
  /// Unless the caller has packed them, each call does.
  Recurrence(const RecurrenceShape& shape, bool goes_back, bool prepacked, const CpuContext& cpu);

  std::string name() const { return "recurrent_" + product_->name(); }
  const Packer& packer() const { return *product_->packer(); }
  int64_t scratch_bytes() const { return scratch_.bytes(); }

  void run(const RecurrenceCall& call, const float* first_state, const float* bias) const;
  void run_back(const RecurrenceCall& call, const float* from_hidden, const float* incoming, float* gradients) const;

 private:
  int64_t gates() const { return gate_count(shape_.cell) * shape_.width; }
  Weights packed(const RecurrenceCall& call) const;
  CellRow row_at(const RecurrenceCall& call, int64_t row, const float* from_hidden) const;
  /// Calls `body(first entry, step, the product's scratch)` for each step of each part of the batch.
  template <class Body>
  void each_step(const RecurrenceCall& call, const Body& body) const;
  template <class Body>
  void each_entry(int64_t first, const Body& body) const;

  RecurrenceShape shape_;
  CpuContext cpu_;
  bool prepacked_;
  /// Parts of the batch that run apart, each on one thread. With one part, the threads share each step.
  int64_t parts_;
  CpuContext step_cpu_;
  std::unique_ptr<Layer> product_;
  ScratchPlan scratch_;
  Area<std::byte> packing_, product_scratch_;
  Area<> from_hidden_;
};

}  // namespace kiln::kernels
