#include "kernels/recurrent/recurrence.h"

namespace kiln::kernels {
namespace {

// Threads that take their own entries never wait for one another, but each reads all the weights at every step. That
// costs nothing if those stay in L2, or if there are rows enough to hide them.
int64_t parts_for(const RecurrenceShape& shape, const CpuContext& cpu) {
  constexpr int64_t kEnoughRows = 12;
  const int64_t threads = cpu.threads();
  const bool fits = gate_count(shape.cell) * shape.width * shape.width <= l2_floats() * 3 / 4;
  return shape.batch % threads == 0 && (fits || shape.batch >= kEnoughRows * threads) ? threads : 1;
}

}  // namespace

Recurrence::Recurrence(const RecurrenceShape& shape, bool goes_back, bool prepacked, const CpuContext& cpu)
    : shape_(shape),
      cpu_(cpu),
      prepacked_(prepacked),
      parts_(parts_for(shape, cpu)),
      step_cpu_{cpu.micro, parts_ > 1 ? ThreadPool(1) : cpu.pool} {
  const int64_t rows = shape.batch / parts_;
  const int64_t gradients = gate_gradient_count(shape.cell) * shape.width;
  const Contraction forward{.rows = {{.size = rows, .a = shape.width, .c = gates()}},
                            .depth = {{shape.width, 1, shape.hidden_stride}},
                            .columns = {.size = gates(), .b = shape.gate_stride}};
  const Contraction backward{.rows = {{.size = rows, .a = gradients, .c = gradients}},
                             .depth = {{gates(), 1, shape.gate_stride}},
                             .columns = {.size = shape.width, .b = shape.hidden_stride}};
  product_ = plan_contraction(goes_back ? backward : forward, {.prepacked = true}, step_cpu_);
  packing_ = scratch_.add<std::byte>(prepacked ? 0 : packer().packed_bytes());
  product_scratch_ = scratch_.add<std::byte>(product_->scratch_bytes(), parts_);
  from_hidden_ = scratch_.add(goes_back ? 0 : shape.batch * gates());
}

Weights Recurrence::packed(const RecurrenceCall& call) const {
  if (prepacked_) return call.weights;
  packer().pack(call.weights.values, packing_.in(call.scratch));
  return {packing_.in(call.scratch)};
}

// `row` counts across the steps and the batch.
CellRow Recurrence::row_at(const RecurrenceCall& call, int64_t row, const float* from_hidden) const {
  const int64_t state = shape_.batch * shape_.width;
  float* before = call.states + row * shape_.width;
  return {shape_.cell, shape_.width,  call.from_inputs + row * gates(), from_hidden, (shape_.steps + 1) * state,
          before,      before + state};
}

template <class Body>
void Recurrence::each_step(const RecurrenceCall& call, const Body& body) const {
  cpu_.pool.run(parts_, [&](int64_t part, int) {
    for (int64_t step = 0; step < shape_.steps; ++step)
      body(part * shape_.batch / parts_, step, product_scratch_.in(call.scratch, part));
  });
}

template <class Body>
void Recurrence::each_entry(int64_t first, const Body& body) const {
  const int64_t count = shape_.batch / parts_;
  step_cpu_.split(count, static_cast<double>(count * gates()), [&](Range range, int) {
    for (int64_t entry = first + range.begin; entry < first + range.end; ++entry) body(entry);
  });
}

void Recurrence::run(const RecurrenceCall& call, const float* first_state, const float* bias) const {
  const Weights weights = packed(call);
  const int64_t state = shape_.batch * shape_.width;
  for (int64_t part = 0; part < state_count(shape_.cell); ++part)
    std::copy_n(first_state + part * state, state, call.states + part * (shape_.steps + 1) * state);
  float* from_hidden = from_hidden_.in(call.scratch);
  each_step(call, [&](int64_t first, int64_t step, std::byte* scratch) {
    product_->run({call.states + step * state + first * shape_.width,
                   weights,
                   from_hidden + first * gates(),
                   {.bias = bias},
                   scratch});
    each_entry(first, [&](int64_t entry) {
      cpu_.micro->advance_cell(row_at(call, step * shape_.batch + entry, from_hidden + entry * gates()));
    });
  });
}

// The result's last row is what each step hands to the one before it.
void Recurrence::run_back(const RecurrenceCall& call, const float* from_hidden, const float* incoming,
                          float* gradients) const {
  const Weights weights = packed(call);
  const int64_t stride = gate_gradient_count(shape_.cell) * shape_.width;
  float* carried = gradients + shape_.steps * shape_.batch * stride;
  std::fill_n(carried, shape_.batch * stride, 0.0F);
  each_step(call, [&](int64_t first, int64_t undone, std::byte* scratch) {
    const int64_t first_row = (shape_.steps - 1 - undone) * shape_.batch;
    each_entry(first, [&](int64_t entry) {
      const int64_t row = first_row + entry;
      cpu_.micro->cell_gradient({row_at(call, row, from_hidden + row * gates()),
                                 incoming + (row + shape_.batch) * shape_.width, carried + entry * stride,
                                 gradients + row * stride});
    });
    float* hidden = carried + first * stride;
    product_->run({gradients + (first_row + first) * stride, weights, hidden, {.addend = hidden}, scratch});
  });
}

}  // namespace kiln::kernels
