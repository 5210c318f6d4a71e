#include "engine/sharing.h"

#include <algorithm>
#include <numeric>

#include "engine/views.h"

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

}  // namespace

bool covers_arena_buffer(const Plan& plan, const View& view) {
  const Buffer& buffer = plan.buffers[view.buffer];
  return buffer.storage == Storage::Arena && view.offset == 0 && product(view.shape) == product(buffer.type.shape);
}

std::vector<Store> write_state_in_place(Plan& plan, const std::vector<Store>& stores) {
  const std::vector<Usage> usage = usage_of(plan);
  int last_refusal = -1;
  for (int index = 0; index < std::ssize(plan.steps); ++index)
    last_refusal = plan.steps[index].can_refuse ? index : last_refusal;

  const auto fits_in_place = [&](const Store& store) {
    const Usage& source = usage[store.source.buffer];
    if (plan.buffers[store.target.buffer].storage != Storage::State || !covers_arena_buffer(plan, store.source))
      return false;
    if (!same_layout(store.source, store.target) || source.writes != 1 || source.writer <= last_refusal) return false;
    const Step& step = plan.steps[source.writer];
    const View& write = *std::ranges::find(step.writes, store.source.buffer, &View::buffer);
    return usage[store.target.buffer].last_reader <= source.writer && may_overwrite(step, store.target.buffer, write);
  };
  std::vector<Store> left;
  for (const Store& store : stores) {
    if (fits_in_place(store)) {
      plan.buffers[store.source.buffer] = plan.buffers[store.target.buffer];
    } else {
      left.push_back(store);
    }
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
