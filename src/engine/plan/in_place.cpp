#include "engine/plan/in_place.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "engine/plan/views.h"

namespace kiln::engine {
namespace {

struct Usage {
  int writer = -1;
  int writes = 0;
  int last_reader = -1;
};

std::vector<Usage> usage_of(const Plan& plan) {
  std::vector<Usage> usage(plan.buffers.size());
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    for (const View& view : plan.steps[index].reads) usage[view.buffer].last_reader = index;
    for (const View& view : plan.steps[index].writes) {
      usage[view.buffer].writer = index;
      ++usage[view.buffer].writes;
    }
  }
  return usage;
}

// Whether the step reads `buffer` only at the very places where it then writes.
bool may_overwrite(const Step& step, int buffer, const View& write) {
  for (int index = 0; index < std::ssize(step.reads); ++index) {
    const View& read = step.reads[index];
    if (read.buffer != buffer) continue;
    if (std::ranges::count(step.overwritable, index) == 0 || read.offset != 0 || !same_layout(read, write))
      return false;
  }
  return true;
}

class InPlaceWriter {
 public:
  InPlaceWriter(Plan& plan, const std::vector<Store>& stores) : plan_(plan), usage_(usage_of(plan)) {
    for (int index = 0; index < std::ssize(plan.steps); ++index)
      last_refusal_ = plan.steps[index].can_refuse ? index : last_refusal_;
    for (const Store& store : stores) stored_.insert(store.source.buffer);
    for (int index = 0; index < std::ssize(plan.buffers); ++index) {
      if (plan.buffers[index].storage == Storage::Input) inputs_.try_emplace(plan.buffers[index].index, index);
    }
  }

  bool place(const Store& store) const {
    const Buffer& buffer = plan_.buffers[store.target.buffer];
    const int target = buffer.storage == Storage::Input ? inputs_.at(buffer.index) : store.target.buffer;
    if (!same_layout(store.source, store.target) || !fits(store.source, target)) return false;
    // Earlier versions of the value go there too, as when each layer changes its own part of one cache.
    for (const View* version = &store.source; version != nullptr && fits(*version, target);
         version = previous(version->buffer)) {
      plan_.buffers[version->buffer] = buffer;
    }
    return true;
  }

 private:
  const Step& writer_of(int buffer) const { return plan_.steps[usage_[buffer].writer]; }
  const View& write_to(int buffer) const { return *std::ranges::find(writer_of(buffer).writes, buffer, &View::buffer); }

  bool fits(const View& version, int target) const {
    const Usage& usage = usage_[version.buffer];
    return covers_arena_buffer(plan_, version) && usage.writes == 1 && usage.writer > last_refusal_ &&
           usage_[target].last_reader <= usage.writer &&
           may_overwrite(writer_of(version.buffer), target, write_to(version.buffer));
  }

  // What the buffer's writer reads first, if it dies there and may be written over.
  const View* previous(int buffer) const {
    const Step& step = writer_of(buffer);
    if (step.reads.empty() || step.writes.size() != 1) return nullptr;
    const int read = step.reads[0].buffer;
    const bool dies = usage_[read].last_reader == usage_[buffer].writer && !stored_.contains(read);
    return dies && may_overwrite(step, read, write_to(buffer)) ? step.reads.data() : nullptr;
  }

  Plan& plan_;
  std::vector<Usage> usage_;
  int last_refusal_ = -1;
  std::set<int> stored_;
  /// The buffer through which each input is read.
  std::map<int, int> inputs_;
};

}  // namespace

bool covers_arena_buffer(const Plan& plan, const View& view) {
  const Buffer& buffer = plan.buffers[view.buffer];
  return buffer.storage == Storage::Arena && view.offset == 0 && product(view.shape) == product(buffer.type.shape);
}

std::vector<int> read_counts(const Plan& plan) {
  std::vector<int> reads(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const View& view : step.reads) ++reads[view.buffer];
  }
  return reads;
}

std::vector<Store> write_state_in_place(Plan& plan, const std::vector<Store>& stores) {
  const InPlaceWriter writer(plan, stores);
  std::vector<Store> left;
  for (const Store& store : stores) {
    if (!writer.place(store)) left.push_back(store);
  }
  return left;
}

void overwrite_dead_inputs(Plan& plan) {
  std::vector<Usage> usage = usage_of(plan);
  std::vector<int> home(plan.buffers.size());
  std::iota(home.begin(), home.end(), 0);
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    Step& step = plan.steps[index];
    for (View& read : step.reads) read.buffer = home[read.buffer];
    for (View& write : step.writes) {
      if (usage[write.buffer].writes != 1 || !covers_arena_buffer(plan, write)) continue;
      const auto spare = std::ranges::find_if(step.reads, [&](const View& read) {
        return usage[read.buffer].last_reader == index && covers_arena_buffer(plan, read) &&
               may_overwrite(step, read.buffer, write);
      });
      if (spare == step.reads.end()) continue;
      usage[spare->buffer].last_reader = usage[write.buffer].last_reader;
      home[write.buffer] = spare->buffer;
      write.buffer = spare->buffer;
    }
  }
}

}  // namespace kiln::engine
