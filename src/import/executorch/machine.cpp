#include "import/executorch/machine.h"

#include <algorithm>

namespace kiln::pte {
namespace {

Sizes stored_sizes(const TensorValue& tensor) {
  Sizes sizes;
  for (const int64_t axis : tensor.order) sizes.push_back(tensor.sizes[axis]);
  return sizes;
}

std::optional<kiln::Value> either(kiln::Value taken, kiln::Value a, kiln::Value b) {
  if (a.id() == b.id()) return a;
  return a.type() == b.type() ? std::optional(where(taken, a, b)) : std::nullopt;
}

}  // namespace

Machine::Machine(Frame& frame) : frame_(&frame) {
  for (const Value& value : frame.method.values) {
    const auto* tensor = std::get_if<TensorValue>(&value);
    const bool is_state = tensor != nullptr && tensor->place && (tensor->data.defined() || !tensor->name.empty());
    if (is_state && tensor->obstacle.empty()) hold_state(*tensor);
  }
}

const TensorValue& Machine::tensor(int id) const {
  require<FileError>(is_tensor(id), "the value {} is no tensor", id);
  const auto& found = std::get<TensorValue>(method().values[id]);
  require<UnsupportedError>(found.obstacle.empty(), "The program has {}, which Kiln cannot read.", found.obstacle);
  return found;
}

// Methods share the state that lies beyond the first arena. What has no initial value starts as zeros.
void Machine::hold_state(const TensorValue& tensor) {
  const Place place = *tensor.place;
  if (!frame_->held.contains(place)) {
    std::string name = tensor.name.empty() ? message("arena{}+{}", place.arena, place.offset) : tensor.name;
    while (place.arena == 1 && frame_->state.contains(name)) name = method().name + "." + name;
    const Sizes sizes = stored_sizes(tensor);
    if (!frame_->state.contains(name)) {
      frame_->state[name] = {tensor.data.defined() ? tensor.data.clone() : Tensor::zeros(tensor.dtype, sizes), {name}};
    }
    frame_->held.try_emplace(place, name, graph().read_state(name, {tensor.dtype, to_shape(sizes)}));
  }
  memory_.insert_or_assign(place, Region{bytes_of(tensor), frame_->held.at(place).second});
}

kiln::Value Machine::stored_at(const TensorValue& tensor, const Shape& shape) {
  const auto [arena, start] = *tensor.place;
  const int64_t end = start + bytes_of(tensor);
  const auto overlaps = [&, arena = arena, start = start](const auto& range) {
    return range[0] == arena && range[1] < end && start < range[2];
  };
  const auto covering = [&, arena = arena](int64_t offset) -> const std::pair<const Place, Region>* {
    auto found = memory_.upper_bound({arena, offset});
    if (found == memory_.begin()) return nullptr;
    --found;
    if (found->first.arena != arena) return nullptr;
    return offset < found->first.offset + found->second.bytes ? &*found : nullptr;
  };
  if (covering(start) == nullptr && std::ranges::none_of(frame_->written, overlaps)) hold_state(tensor);
  std::vector<kiln::Value> parts;
  for (int64_t offset = start; offset < end;) {
    const auto* found = covering(offset);
    require<UnsupportedError>(found != nullptr && found->second.stored.dtype() == tensor.dtype,
                              "The program reads memory whose contents Kiln cannot follow.");
    const auto& [place, region] = *found;
    const bool is_same_start = place.offset == start;
    if (is_same_start && tensor.is_dynamic && region.stored.rank() == std::ssize(shape)) return region.stored;
    if (is_same_start && region.bytes == end - start) return reshape(region.stored, shape);
    const int64_t bytes = std::min(end, place.offset + region.bytes) - offset;
    const int64_t width = size_of(tensor.dtype);
    parts.push_back(slice(flatten(region.stored), 0, (offset - place.offset) / width, bytes / width));
    offset += bytes;
  }
  return reshape(concat(parts, 0), shape);
}

kiln::Value Machine::read(int id) {
  const TensorValue& found = tensor(id);
  if (const auto value = bound_.find(id); value != bound_.end()) return value->second;
  if (bytes_of(found) == 0) return constant(graph(), Tensor::empty(found.dtype, found.sizes));
  require<FileError>(found.place || found.data.defined(), "the tensor {} is read before it is written", id);
  const kiln::Value stored =
      found.place ? stored_at(found, to_shape(stored_sizes(found))) : constant(graph(), found.data);
  return permute(stored, inverse_order(found.order));
}

void Machine::store(const TensorValue& tensor, std::optional<kiln::Value> stored) {
  const Place place = *tensor.place;
  const int64_t end = place.offset + bytes_of(tensor);
  if (end == place.offset) return;
  auto first = memory_.lower_bound(place);
  if (first != memory_.begin()) {
    const auto& [before, region] = *std::prev(first);
    if (before.arena == place.arena && before.offset + region.bytes > place.offset) --first;
  }
  memory_.erase(first, memory_.lower_bound({place.arena, end}));
  if (stored) memory_.emplace(place, Region{bytes_of(tensor), *stored});
  frame_->written.push_back({place.arena, place.offset, end});
}

void Machine::write(int id, kiln::Value value) {
  const TensorValue& found = tensor(id);
  require<FileError>(value.dtype() == found.dtype && value.rank() == std::ssize(found.sizes),
                     "the tensor {} cannot hold {}", id, value.type());
  if (!found.is_dynamic) value = reshape(value, to_shape(found.sizes));
  if (!found.place) return bind(id, value);
  bound_.erase(id);
  store(found, permute(value, found.order));
}

void Machine::spoil(int id) {
  bound_.erase(id);
  if (tensor(id).place) store(tensor(id), std::nullopt);
}

Dim Machine::number(int id) const {
  if (const auto found = numbers_.find(id); found != numbers_.end()) {
    require<UnsupportedError>(found->second.has_value(), "The program's branches give different sizes.");
    return *found->second;
  }
  const Value& value = method().values[id];
  if (const auto* real = std::get_if<double>(&value)) return Dim::real(*real);
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? 1 : 0;
  require<FileError>(std::holds_alternative<int64_t>(value), "the value {} is no number", id);
  return std::get<int64_t>(value);
}

void Machine::join(const Machine& other, kiln::Value taken) {
  std::array sides{other.memory_, std::exchange(memory_, {})};
  for (auto& side : sides) {
    for (const auto& [place, held] : frame_->held) {
      side.try_emplace(place,
                       Region{product(held.second.shape()).constant() * size_of(held.second.dtype()), held.second});
    }
  }
  for (const auto& [place, region] : sides[0]) {
    const auto ours = sides[1].find(place);
    const auto value = ours == sides[1].end() ? std::nullopt : either(taken, region.stored, ours->second.stored);
    if (value) memory_.emplace(place, Region{region.bytes, *value});
  }
  for (const auto& [id, ours] : std::exchange(bound_, {})) {
    if (!other.bound_.contains(id)) continue;
    const std::optional<kiln::Value> value = either(taken, other.bound_.at(id), ours);
    value ? bind(id, *value) : spoil(id);
  }
  for (const auto& [id, theirs] : other.numbers_) {
    if (const auto [entry, is_new] = numbers_.try_emplace(id, theirs); entry->second != theirs) entry->second.reset();
  }
}

void Machine::record_state_writes() {
  for (const auto& [place, held] : frame_->held) {
    const auto& [name, initial] = held;
    const auto found = memory_.find(place);
    require<UnsupportedError>(found != memory_.end() || product(initial.shape()) == 0,
                              "The program writes over its state '{}'.", name);
    if (found == memory_.end() || found->second.stored.id() == initial.id()) continue;
    graph().state_writes[name] = reshape(found->second.stored, initial.shape()).id();
  }
}

}  // namespace kiln::pte
