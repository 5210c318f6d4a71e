#include "engine/cpu/binding.h"

#include <chrono>
#include <set>

#include "core/collectives.h"
#include "core/interrupt.h"
#include "engine/plan/arena.h"

namespace kiln::engine::cpu {
namespace {

// Operations and results. After less work than this, even reading the clock would show.
constexpr double kSlowStep = 1e5;

// A new shape's first call waits for its binding, most of whose cost is allocation.
void evaluate_into(Sizes& sizes, const Shape& shape, SymbolValues symbols) {
  sizes.clear();
  for (const Dim& size : shape) sizes.push_back(size.evaluate(symbols));
}

}  // namespace

Binding::Binding(const Plan& plan, SymbolValues symbols, const Settings& settings, PackedWeightCache& weights,
                 ArenaPool& arenas, ResultPool& results)
    : arenas_(arenas), results_(results) {
  const ArenaPlacement arena = place_buffers(plan, symbols);
  int64_t scratch_bytes = 0;
  std::vector<Array> arrays;
  std::vector<bool> is_packed;
  steps_.reserve(plan.steps.size());
  bool has_changed_state = false;
  for (const Step& step : plan.steps) {
    stop_if_asked();
    const size_t first_address = addresses_.size();
    size_t count = 0;
    for (const std::vector<View>* views : {&step.reads, &step.writes}) {
      for (const View& view : *views) {
        const Buffer& buffer = plan.buffers[view.buffer];
        if (count == arrays.size()) arrays.emplace_back();
        Array& array = arrays[count];
        array.place = count++;
        array.dtype = view.dtype;
        array.offset = view.offset.evaluate(symbols);
        evaluate_into(array.shape, view.shape, symbols);
        evaluate_into(array.strides, view.strides, symbols);
        array.constant = buffer.storage == Storage::Constant ? buffer.index : -1;
        addresses_.push_back(
            {buffer.storage, buffer.index, arena.offsets[view.buffer] + array.offset * size_of(view.dtype)});
      }
    }
    // Judged by the buffer, since a sum over nothing is seen through an empty view and must still write its zeros.
    // But a layer with no result may be an empty part of a concatenation.
    const auto is_empty = [&](const View& view) {
      return std::ranges::any_of(step.layer() != nullptr ? view.shape : plan.buffers[view.buffer].type.shape,
                                 [&](const Dim& size) { return size.evaluate(symbols) == 0; });
    };
    if (std::ranges::all_of(step.writes, is_empty)) {
      addresses_.resize(first_address);
      continue;
    }
    const std::span own(arrays.data(), count);
    is_packed.assign(count, false);
    steps_.push_back(
        {&step, cpu::bind(step, {own, symbols, settings, weights, is_packed}), first_address, own.back().shape});
    for (const Array& array : own) {
      Address& address = addresses_[first_address + array.place];
      if (is_packed[array.place]) address.offset = 0;
      if (array.constant >= 0 && !is_packed[array.place]) address.constant = weights.plain(array.constant);
    }
    scratch_bytes = std::max(scratch_bytes, steps_.back().kernel.scratch_bytes);
    has_changed_state |= std::ranges::any_of(step.writes, [&](const View& view) {
      const Storage storage = plan.buffers[view.buffer].storage;
      return storage == Storage::State || storage == Storage::Input;
    });
    steps_.back().may_be_last =
        !has_changed_state && steps_.back().kernel.flops + element_count(own.back().shape) > kSlowStep;
  }
  const kernels::Prefetch* upcoming = nullptr;
  std::set<int> written_later;
  for (size_t i = steps_.size(); i-- > 0;) {
    BoundStep& bound = steps_[i];
    for (const View& view : bound.step->writes) {
      const Buffer& buffer = plan.buffers[view.buffer];
      if (buffer.storage == Storage::State && written_later.insert(buffer.index).second)
        bound.finished_state.push_back(buffer.index);
    }
    bound.upcoming = upcoming;
    const auto has_bytes = [](const kernels::Prefetch& read) { return read.bytes > 0; };
    if (std::ranges::any_of(bound.kernel.first_reads, has_bytes)) upcoming = bound.kernel.first_reads.data();
  }
  // Every step has its scratch in the same place, where it is likely still in cache.
  scratch_offset_ = arena.bytes;
  table_offset_ = scratch_offset_ + scratch_bytes;
  for (const Type& type : plan.outputs) outputs_.emplace_back(type.dtype, evaluate(type.shape, symbols));
}

std::vector<Tensor> Binding::run(std::span<const Tensor> inputs, std::span<const Tensor> state,
                                 std::vector<StepTime>* times) const {
  std::vector<Tensor> outputs;
  outputs.reserve(outputs_.size());
  for (const auto& [dtype, shape] : outputs_) outputs.push_back(results_.take(dtype, shape));
  const ArenaPool::Lease arena(arenas_, table_offset_ + static_cast<int64_t>(addresses_.size() * sizeof(void*)));
  const auto start_of = [&](const Address& address) {
    switch (address.storage) {
      case Storage::Arena: return arena.memory();
      case Storage::Input: return inputs[address.index].bytes();
      case Storage::Output: return outputs[address.index].bytes();
      case Storage::State: return state[address.index].bytes();
      default: return address.constant;
    }
  };
  void** table = reinterpret_cast<void**>(arena.memory() + table_offset_);
  for (size_t i = 0; i < addresses_.size(); ++i) table[i] = start_of(addresses_[i]) + addresses_[i].offset;

  using Clock = std::chrono::steady_clock;
  for (const BoundStep& bound : steps_) {
    const Clock::time_point start = times != nullptr ? Clock::now() : Clock::time_point();
    try {
      bound.kernel.run({table + bound.first_address, arena.memory() + scratch_offset_, bound.upcoming});
    } catch (const InputError& error) {
      fail<InputError>("{}, {}", error.what(), *bound.step->origin);
    }
    for (const int slot : bound.finished_state) CollectiveScope::note_written(slot);
    if (bound.may_be_last) stop_if_asked();
    if (times == nullptr) continue;
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    times->push_back({bound.step, bound.kernel.name, bound.shape, bound.kernel.flops, elapsed.count()});
  }
  return outputs;
}

}  // namespace kiln::engine::cpu
