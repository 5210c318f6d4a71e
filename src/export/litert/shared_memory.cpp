// LiteRT lets a reshape share its operand's memory, and some kernels write their result over an operand. Before such a
// write it counts the readers of that operand and of the memory's first owner, but not of the tensors between them.
#include <utility>

#include "export/litert/document.h"

namespace kiln::litert {
namespace {

bool overwrites(Kernel kernel) {
  using enum Kernel;
  return kernel == Add || kernel == Sub || kernel == Mul || kernel == Div || kernel == Softmax || kernel == UpdateSlice;
}

class Sharing {
 public:
  explicit Sharing(const Body& body) : readers_(body.tensors.size()), writers_(body.tensors.size()) {
    for (const Slot output : body.outputs) ++readers_[output];
    for (const Step& step : body.steps) {
      for (const Slot input : step.inputs) {
        if (input != kAbsent) ++readers_[input];
      }
      for (const Slot output : step.outputs) writers_[output] = &step;
    }
  }

  bool hides_a_reader(Slot slot) const {
    if (readers_[slot] > 1) return false;
    while (writers_[slot] != nullptr && writers_[slot]->kernel == Kernel::Reshape) {
      slot = writers_[slot]->inputs[0];
      const Step* writer = writers_[slot];
      const bool may_borrow = writer != nullptr && (writer->kernel == Kernel::Reshape || overwrites(writer->kernel));
      if (may_borrow && readers_[slot] > 1) return true;
    }
    return false;
  }

 private:
  std::vector<int> readers_;
  std::vector<const Step*> writers_;
};

}  // namespace

void guard_shared_memory(Body& body) {
  const Sharing sharing(body);
  std::vector<Step> steps;
  for (Step step : body.steps) {
    for (Slot& input : step.inputs) {
      if (!overwrites(step.kernel) || !sharing.hides_a_reader(input)) continue;
      TensorEntry copy = body.tensors[input];
      const TensorEntry& result = body.tensors[step.outputs[0]];
      const bool is_fixed = copy.shape == copy.first_shape && result.shape == result.first_shape;
      if (is_fixed && element_count(copy.shape) != element_count(result.shape)) continue;
      copy.name += "/copy";
      const Slot shared = std::exchange(input, static_cast<Slot>(body.tensors.size()));
      body.tensors.push_back(std::move(copy));
      // A copy that XNNPACK can also make.
      steps.push_back({Kernel::Maximum, {shared, shared}, {input}, {}});
    }
    steps.push_back(std::move(step));
  }
  body.steps = std::move(steps);
}

}  // namespace kiln::litert
