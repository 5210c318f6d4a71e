#include "engine/cpu/packed_weights.h"

#include <algorithm>

#include "core/elements.h"

namespace kiln::engine::cpu {
namespace {

// Whether its axes, but for those that only repeat it, run over `count` numbers in some order.
bool covers(const Array& array, int64_t count) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (array.shape[axis] != 1 && array.strides[axis] != 0) axes.emplace_back(array.strides[axis], array.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != expected) return false;
    expected *= size;
  }
  return array.offset == 0 && expected == count;
}

}  // namespace

void PackedWeightCache::survey(const Plan& plan) {
  const std::scoped_lock lock(mutex_);
  for (const Step& step : plan.steps) survey(plan, step);
}

void PackedWeightCache::survey(const Plan& plan, const Step& step) {
  const auto uses = [&](const View& view) {
    const Buffer& buffer = plan.buffers[view.buffer];
    return buffer.storage == Storage::Constant ? &uses_[buffer.index] : nullptr;
  };
  if (const auto* block = std::get_if<BlockStep>(&step.work)) {
    for (const Step& part : block->parts) survey(plan, part);
  }
  if (const auto* other = std::get_if<OperatorStep>(&step.work); other != nullptr && other->op == Op::Take) {
    if (Uses* table = uses(step.reads[0])) table->is_looked_up = true;
  }
  const LayerStep* layer = step.layer();
  Uses* own = layer != nullptr ? uses(step.reads[1]) : nullptr;
  if (own == nullptr) return;
  const Shape& result = step.writes[0].shape;
  own->has_many_rows |= product(result) != result[layer->op == Op::MatMul ? result.size() - 1 : 1];
  if (layer->op != Op::MatMul) return;
  const View& weights = step.reads[1];
  const size_t last = weights.shape.size() - 1;
  const Shape& stored = plan.buffers[weights.buffer].type.shape;
  const Format format = layer->weights.format;
  if (stored.size() == 2 && weights.shape[last] == stored[0] && weights.strides[last - 1] == 1 &&
      weights.shape[last - 1] == stored[1] * info(format).per_element() &&
      weights.strides[last] == weights.shape[last - 1]) {
    own->linear = {{stored[0].constant(), weights.shape[last - 1].constant()}, format};
  }
}

PackedWeightCache::Uses PackedWeightCache::uses_of(int constant) const {
  const std::scoped_lock lock(mutex_);
  const auto found = uses_.find(constant);
  return found == uses_.end() ? Uses() : found->second;
}

bool PackedWeightCache::is_finite(int constant) {
  const std::scoped_lock lock(mutex_);
  if (!finite_.contains(constant)) finite_[constant] = all_finite(constants_.get(constant));
  return finite_[constant];
}

const std::byte* PackedWeightCache::packed(const Array& weights, Format format,
                                           const std::shared_ptr<const kernels::Packer>& packer) {
  const std::string key =
      message("{} from {}: {} {}", weights.constant, weights.offset, format, packer->packing_name());
  const std::scoped_lock lock(mutex_);
  if (const auto found = forms_.find(key); found != forms_.end()) return found->second.get();
  const std::shared_ptr<std::byte> form = allocate(packer->packed_bytes());
  ConstantPool::Recovery recovery;
  const int64_t count = constants_.size_of(weights.constant) * info(format).per_element();
  if (count > 0 && covers(weights, count) && packer->exact_count() == count) {
    recovery = [packer, form](std::byte* plain) { packer->unpack(form.get(), plain); };
  }
  const auto pack = [&](const Tensor& plain, bool is_spent) {
    const std::byte* first = plain.bytes() + info(format).bytes(weights.offset);
    if (!is_spent || !recovery) return packer->pack(first, form.get());
    packer->pack_in_order(first, form.get(), [&](int64_t done) { discard_start(plain.memory(), done); });
    discard_start(plain.memory(), plain.byte_size());
  };
  constants_.repack(weights.constant, pack, recovery);
  return forms_.emplace(key, form).first->second.get();
}

const std::byte* PackedWeightCache::derived(const std::byte* packed, const kernels::Layer& layer) {
  if (layer.derived_bytes() == 0) return nullptr;
  const std::string key = message("{}: {}", reinterpret_cast<uintptr_t>(packed), layer.derived_name());
  const std::scoped_lock lock(mutex_);
  if (const auto found = forms_.find(key); found != forms_.end()) return found->second.get();
  const std::shared_ptr<std::byte> form = allocate(layer.derived_bytes());
  layer.derive(packed, form.get());
  return forms_.emplace(key, form).first->second.get();
}

}  // namespace kiln::engine::cpu
