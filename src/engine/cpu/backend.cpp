#include "engine/cpu/backend.h"

#include "engine/cpu/binding.h"
#include "kernels/data/copy.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::engine::cpu {
namespace {

bool takes(const LayerStep& step, DType dtype) {
  return dtype == DType::Float32 && has_trait(step.op, Trait::Contraction);
}
bool takes(const OperatorStep& step, DType dtype) { return binder_for(step.op, dtype) != nullptr; }
bool takes(const CachedAttentionStep& /*step*/, DType dtype) { return dtype == DType::Float32; }
bool takes(const IntegerStep& step, DType dtype) { return has_integer_loop(step.op, dtype); }
bool takes(const ReductionStep& step, DType /*dtype*/) { return has_reduction(step.op); }
bool takes(const UpdateStep& step, DType dtype) { return has_update(step, dtype); }
bool takes(const auto& /*step*/, DType /*dtype*/) { return true; }

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const Settings& settings) : settings_(settings), weights_(constants()) {}

  bool keeps_whole(const Node& node) const override {
    return has_instruction(node.op, node.type.dtype) || has_reduction(node.op) ||
           binder_for(node.op, node.type.dtype) != nullptr;
  }
  bool has_instruction(Op op, DType dtype) const override { return has_arithmetic(op, dtype); }
  bool has_kernel(const Work& work, DType dtype) const override {
    return std::visit([&](const auto& step) { return takes(step, dtype); }, work);
  }

  std::string name() const override { return settings_.cpu.micro->name; }
  int threads() const override { return settings_.cpu.threads(); }

  void survey(const Plan& plan) override { weights_.survey(plan); }
  std::unique_ptr<const BoundPlan> bind(const Plan& plan, SymbolValues symbols) override {
    return std::make_unique<const Binding>(plan, symbols, settings_, weights_, arenas_, results_);
  }
  void copy(const Tensor& from, const Sizes& from_strides, const Tensor& to, const Sizes& to_strides) const override {
    kernels::Copy(size_of(to.dtype()), to.shape(), from_strides, to_strides, settings_.cpu)
        .run(from.bytes(), to.bytes());
  }

 private:
  Settings settings_;
  PackedWeightCache weights_;
  ArenaPool arenas_;
  ResultPool results_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Settings& settings) { return std::make_unique<CpuBackend>(settings); }

bool gains_from(Format format, const kernels::CpuContext& cpu) {
  constexpr int64_t kLarge = 1024;
  return kernels::choose_matrix_kernel({kLarge, kLarge, kLarge, {}, format}, *cpu.micro).input == format;
}

}  // namespace kiln::engine::cpu
