#include "engine/binding.h"

#include <chrono>

#include "core/interrupt.h"

namespace kiln::engine {
namespace {

// Operations and results. After less work than this, even reading the clock would show.
constexpr double kSlowStep = 1e5;

// A new shape's first call waits for its binding, most of whose cost is allocation.
void evaluate_into(Sizes& sizes, const Shape& shape, SymbolValues symbols) {
  sizes.clear();
  for (const Dim& size : shape) sizes.push_back(size.evaluate(symbols));
}

// Each arena buffer lives from the first step that touches it to the last.
Sizes place_buffers(const Plan& plan, SymbolValues symbols, ArenaLayout& layout) {
  std::vector<int> touches(plan.buffers.size());
  const auto each_arena_buffer = [&](const Step& step, auto visit) {
    for (const std::vector<View>* views : {&step.reads, &step.writes}) {
      for (const View& view : *views) {
        if (plan.buffers[view.buffer].storage == Storage::Arena) visit(view.buffer);
      }
    }
  };
  for (const Step& step : plan.steps) each_arena_buffer(step, [&](int buffer) { ++touches[buffer]; });
  Sizes offsets(plan.buffers.size(), 0);
  Sizes bytes(plan.buffers.size(), -1);
  Sizes shape;
  for (const Step& step : plan.steps) {
    each_arena_buffer(step, [&](int buffer) {
      if (bytes[buffer] >= 0) return;
      const Type& type = plan.buffers[buffer].type;
      evaluate_into(shape, type.shape, symbols);
      bytes[buffer] = element_count(shape) * size_of(type.dtype);
      offsets[buffer] = layout.take(bytes[buffer]);
    });
    each_arena_buffer(step, [&](int buffer) {
      if (--touches[buffer] == 0) layout.release(offsets[buffer], bytes[buffer]);
    });
  }
  return offsets;
}

}  // namespace

Binding::Binding(const Plan& plan, SymbolValues symbols, const Settings& settings, Packings& packings) {
  ArenaLayout layout;
  const Sizes offsets = place_buffers(plan, symbols, layout);
  int64_t scratch_bytes = 0;
  std::vector<Array> arrays;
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
        Array& array = arrays[count++];
        array.dtype = view.dtype;
        array.offset = view.offset.evaluate(symbols);
        evaluate_into(array.shape, view.shape, symbols);
        evaluate_into(array.strides, view.strides, symbols);
        array.constant = buffer.storage == Storage::Constant ? &buffer.constant : nullptr;
        addresses_.push_back({buffer.storage, buffer.index, offsets[view.buffer] + array.offset * size_of(view.dtype),
                              buffer.constant.bytes()});
      }
    }
    // Judged by the buffer, since a sum over nothing is seen through an empty view and must still write its zeros.
    const auto is_empty = [&](const View& view) {
      return std::ranges::any_of(plan.buffers[view.buffer].type.shape,
                                 [&](const Dim& size) { return size.evaluate(symbols) == 0; });
    };
    if (std::ranges::all_of(step.writes, is_empty)) continue;
    const std::span own(arrays.data(), count);
    steps_.push_back({&step, step.bind({own, symbols, settings, packings}), first_address, own.back().shape});
    scratch_bytes = std::max(scratch_bytes, steps_.back().launch.scratch_bytes);
    has_changed_state |= std::ranges::any_of(step.writes, [&](const View& view) {
      const Storage storage = plan.buffers[view.buffer].storage;
      return storage == Storage::State || storage == Storage::Input;
    });
    steps_.back().may_be_last =
        !has_changed_state && steps_.back().launch.flops + element_count(own.back().shape) > kSlowStep;
  }
  const kernels::Prefetch* upcoming = nullptr;
  for (size_t i = steps_.size(); i-- > 0;) {
    BoundStep& bound = steps_[i];
    bound.upcoming = upcoming;
    const auto has_bytes = [](const kernels::Prefetch& read) { return read.bytes > 0; };
    if (std::ranges::any_of(bound.launch.first_reads, has_bytes)) upcoming = bound.launch.first_reads.data();
  }
  // Every step has its scratch in the same place, where it is likely still in cache.
  scratch_offset_ = layout.size();
  table_offset_ = scratch_offset_ + scratch_bytes;
  for (const Type& type : plan.outputs) outputs_.emplace_back(type.dtype, evaluate(type.shape, symbols));
}

std::vector<Tensor> Binding::run(std::span<const Tensor> inputs, std::span<const Tensor> state, ArenaPool& arenas,
                                 std::vector<StepTime>* times) const {
  std::vector<Tensor> outputs;
  outputs.reserve(outputs_.size());
  for (const auto& [dtype, shape] : outputs_) outputs.push_back(Tensor::empty(dtype, shape));
  const ArenaPool::Lease arena(arenas, table_offset_ + static_cast<int64_t>(addresses_.size() * sizeof(void*)));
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
      bound.launch.run({table + bound.first_address, arena.memory() + scratch_offset_, bound.upcoming});
    } catch (const InputError& error) {
      fail<InputError>("{}, {}", error.what(), *bound.step->origin);
    }
    if (bound.may_be_last) stop_if_asked();
    if (times == nullptr) continue;
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    times->push_back({bound.step, bound.launch.kernel, bound.shape, bound.launch.flops, elapsed.count()});
  }
  return outputs;
}

}  // namespace kiln::engine
