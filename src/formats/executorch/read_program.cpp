#include <formats/executorch/program_generated.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/files.h"
#include "core/format.h"
#include "formats/executorch/layout.h"
#include "formats/json.h"

namespace kiln::pte {
namespace {

template <class... Args>
void expect(bool condition, detail::Pattern<Args...> pattern, const Args&... arguments) {
  require<FileError, Args...>(condition, pattern, arguments...);
}

template <class Vector>
uint32_t count_of(const Vector* vector) {
  return vector == nullptr ? 0 : vector->size();
}

template <class Vector>
auto item_of(const Vector* vector, uint64_t index, std::string_view what) {
  expect(index < count_of(vector), "there is no {} {}", what, index);
  if constexpr (std::is_arithmetic_v<typename Vector::value_type>)
    return number_at(*vector, index);
  else
    return vector->Get(index);
}

class ProgramReader {
 public:
  explicit ProgramReader(Bytes file) : file_(std::move(file)), budget_(kExpansion * file_.size()) {}

  Program read() {
    verify();
    for (uint32_t i = 0; i < count_of(root_->named_segments()); ++i) {
      const wire::NamedSegment* named = root_->named_segments()->Get(i);
      named_[text_of(named->key())] = segment(named->segment());
    }
    Program program;
    const uint32_t count = count_of(root_->methods());
    const bool shares = count > 0 && text_of(root_->methods()->Get(count - 1)->name()) == kSharedStateMethod;
    const Sizes shared_arenas = shares ? arenas_of(*root_->methods()->Get(count - 1)) : Sizes();
    for (uint32_t i = 0; i < count; ++i) program.methods.push_back(method(*root_->methods()->Get(i), shared_arenas));
    expect(!program.methods.empty(), "there is no method");
    return program;
  }

 private:
  // Any number of tables may point at one list, so a small file could otherwise unpack without end.
  static constexpr int64_t kExpansion = 16;

  void spend(int64_t bytes) {
    expect((budget_ -= bytes) >= 0, "it unpacks to more than {} times its size", kExpansion);
  }

  std::string text_of(const flatbuffers::String* text) {
    spend(count_of(text));
    return parse_json(write_json(flatbuffers::GetString(text))).get<std::string>();  // which makes it valid UTF-8
  }

  template <class Vector>
  Sizes numbers_of(const Vector* vector) {
    spend(count_of(vector));
    return sizes_in(vector);
  }

  void verify() {
    FileHeader header;
    uint64_t program_bytes = file_.size();
    if (file_.size() >= FileHeader::kOffset + int64_t{sizeof(header)} &&
        std::memcmp(file_.bytes() + FileHeader::kOffset, header.magic.data(), header.magic.size()) == 0) {
      std::memcpy(&header, file_.bytes() + FileHeader::kOffset, sizeof(header));
      program_bytes = part_of(file_, 0, header.program_bytes).size();
      segments_ = part_of(file_, header.segments_offset, file_.size() - header.segments_offset);
    }
    expect(program_bytes < FLATBUFFERS_MAX_BUFFER_SIZE, "its program passes the limit of 2 GiB");
    flatbuffers::Verifier verifier(file_.data<uint8_t>(), program_bytes, 16, program_bytes);
    expect(wire::VerifyProgramBuffer(verifier), "its tables do not fit together");
    root_ = wire::GetProgram(file_.bytes());
    require<UnsupportedError>(root_->version() == 0, "The program has schema version {}, but Kiln reads version 0.",
                              root_->version());
  }

  Bytes segment(uint32_t index) const {
    const wire::Segment* found = item_of(root_->segments(), index, "segment");
    return part_of(segments_, found->offset(), found->size());
  }

  Bytes inline_bytes(const wire::Bytes* table) const {
    expect(table->bytes() != nullptr, "some data is missing");
    return part_of(file_, table->bytes()->data() - file_.data<uint8_t>(), table->bytes()->size());
  }

  Bytes data_of(const wire::Tensor& tensor) const {
    const wire::DataTable* table = root_->constants();
    if (tensor.place() != nullptr) {
      const uint64_t index = tensor.naming() == nullptr ? 0 : tensor.naming()->initial_data_table();
      table = item_of(root_->initial_data(), index, "table of initial values");
    } else if (table == nullptr || count_of(table->offsets()) == 0) {
      return inline_bytes(item_of(root_->inline_constants(), tensor.data(), "constant"));
    }
    const Bytes whole = segment(table->segment());
    const uint64_t offset = item_of(table->offsets(), tensor.data(), "constant");
    return part_of(whole, offset, whole.size() - offset);
  }

  TensorValue tensor(const wire::Tensor& stored, const Sizes& arenas) {
    TensorValue tensor{.sizes = numbers_of(stored.sizes()),
                       .is_dynamic = stored.sizing() != wire::Sizing::Fixed,
                       .order = numbers_of(stored.axis_order())};
    expect(tensor.sizes.size() <= kMaxRank && tensor.order.size() == tensor.sizes.size(), "a tensor's rank is wrong");
    Sizes stored_sizes;
    for (int64_t axis : tensor.order) {
      expect(axis < std::ssize(tensor.sizes) && std::ranges::count(tensor.order, axis) == 1, "{} is no order of axes",
             tensor.order);
      stored_sizes.push_back(tensor.sizes[axis]);
    }
    const std::optional<DType> dtype = dtype_with_code(static_cast<int64_t>(stored.element()));
    tensor.dtype = dtype.value_or(DType::UInt8);
    const int64_t bytes = element_count(tensor.sizes) * size_of(tensor.dtype);
    if (stored.naming() != nullptr) tensor.name = text_of(stored.naming()->name());
    if (const wire::Place* place = stored.place()) {
      const uint64_t offset = uint64_t{place->offset_high()} << 32 | place->offset_low();
      expect(place->arena() >= 1 && place->arena() <= arenas.size(), "there is no arena {}", place->arena());
      const int64_t room = arenas[place->arena() - 1];
      expect(bytes <= room && offset <= static_cast<uint64_t>(room - bytes), "a tensor does not lie within its arena");
      tensor.place = {place->arena(), static_cast<int64_t>(offset)};
    }
    expect(stored.first_element() == 0, "a tensor does not start at its storage's start");
    if (!dtype) {
      tensor.obstacle = message("a tensor of ExecuTorch's scalar type {}", static_cast<int>(stored.element()));
    } else if (stored.sizing() != wire::Sizing::Fixed && stored.sizing() != wire::Sizing::Bounded) {
      tensor.obstacle = "a tensor whose size has no bound";
    } else if (stored.naming() != nullptr && stored.naming()->residence() != wire::Residence::InFile) {
      tensor.obstacle = message("'{}', which is kept in a separate .ptd file", tensor.name);
    } else if (stored.data() != 0) {
      tensor.data = tensor_in(data_of(stored), tensor.dtype, stored_sizes);
    }
    return tensor;
  }

  // `lowest` is -1 where None may be written that way.
  template <class Vector>
  std::vector<int> ids(const Vector* vector, int64_t count, int64_t lowest = 0) {
    const Sizes numbers = numbers_of(vector);
    for (int64_t id : numbers) expect(id >= lowest && id < count, "there is no value {}", id);
    return narrowed<int>(numbers);
  }

  Value value(const wire::Value& stored, int64_t count, const Sizes& arenas) {
    using enum wire::Content;
    if (stored.content_type() == Nothing) return {};
    expect(stored.content() != nullptr, "a value is empty");
    switch (stored.content_type()) {
      case Integer: return stored.content_as_Integer()->value();
      case Truth: return stored.content_as_Truth()->value();
      case Real: return stored.content_as_Real()->value();
      case Tensor: return tensor(*stored.content_as_Tensor(), arenas);
      case Text: return text_of(stored.content_as_Text()->value());
      case Integers: return IntegerList{ids(stored.content_as_Integers()->ids(), count)};
      case Truths: return narrowed<bool>(numbers_of(stored.content_as_Truths()->values()));
      case Tensors: return TensorList{ids(stored.content_as_Tensors()->ids(), count)};
      case OptionalTensors: return TensorList{ids(stored.content_as_OptionalTensors()->ids(), count, -1), true};
      case Reals: {
        const auto* reals = stored.content_as_Reals()->values();
        spend(count_of(reals));
        std::vector<double> copy(count_of(reals));
        if (!copy.empty()) std::memcpy(copy.data(), reals->Data(), copy.size() * sizeof(double));
        return copy;
      }
      default: fail<FileError>("a value is of the unknown kind {}", static_cast<int>(stored.content_type()));
    }
  }

  static void check_list(const Method& method, const Value& value) {
    if (const auto* integers = std::get_if<IntegerList>(&value)) {
      for (int id : integers->ids) expect(std::holds_alternative<int64_t>(method.values[id]), "{} is no integer", id);
    } else if (const auto* tensors = std::get_if<TensorList>(&value)) {
      for (int id : tensors->ids) {
        const bool is_none = id < 0 || std::holds_alternative<std::monostate>(method.values[id]);
        expect(is_none ? tensors->may_hold_none : std::holds_alternative<TensorValue>(method.values[id]),
               "{} is no tensor", id);
      }
    }
  }

  Instruction instruction(const wire::Instruction& stored, const Method& method, int64_t instruction_count) {
    using enum wire::Action;
    const auto checked = [](int index, size_t count, std::string_view what) {
      expect(index >= 0 && static_cast<size_t>(index) < count, "there is no {} {}", what, index);
      return index;
    };
    const auto id = [&](int index) { return checked(index, method.values.size(), "value"); };
    expect(stored.action() != nullptr, "an instruction is empty");
    if (const auto* call = stored.action_as_CallKernel()) {
      return {Action::Kernel, checked(call->kernel(), method.kernels.size(), "kernel"),
              ids(call->arguments(), std::ssize(method.values))};
    }
    if (const auto* call = stored.action_as_CallDelegate()) {
      return {Action::Delegate, checked(call->delegate(), method.delegates.size(), "delegate"),
              ids(call->arguments(), std::ssize(method.values))};
    }
    if (const auto* move = stored.action_as_Move()) return {Action::Move, 0, {id(move->source()), id(move->target())}};
    if (const auto* jump = stored.action_as_JumpUnless()) {
      return {Action::JumpUnless,
              checked(jump->destination(), instruction_count + 1, "instruction"),
              {id(jump->condition())}};
    }
    expect(stored.action_type() == Release, "an instruction is of an unknown kind");
    return {Action::Release, 0, {id(stored.action_as_Release()->value())}};
  }

  Delegate delegate(const wire::Delegate& stored) {
    Delegate delegate{text_of(stored.backend())};
    const wire::PayloadLocation* location = stored.payload();
    expect(location != nullptr, "a delegate has no payload");
    const Bytes payload = location->storage() == wire::Storage::Segment
                              ? segment(location->index())
                              : inline_bytes(item_of(root_->inline_payloads(), location->index(), "payload"));
    if (delegate.backend != xnn::kBackend) {
      delegate.obstacle = message("the delegate {:?}", delegate.backend);
      return delegate;
    }
    spend(payload.size() / kExpansion);
    try {
      delegate.graph = decode_payload(payload, [&](const std::string& key) {
        require<UnsupportedError>(named_.contains(key), "weights that are kept in a separate .ptd file");
        return named_.at(key);
      });
    } catch (const UnsupportedError& error) {
      delegate.obstacle = error.what();
    }
    spend(std::ssize(delegate.graph.nodes) + std::ssize(delegate.graph.values));
    return delegate;
  }

  Sizes arenas_of(const wire::Method& stored) {
    Sizes arenas = numbers_of(stored.arena_bytes());
    if (!arenas.empty()) arenas.erase(arenas.begin());
    for (int64_t bytes : arenas) expect(bytes >= 0 && bytes <= kMaxElements, "an arena has {} bytes", bytes);
    return arenas;
  }

  Method method(const wire::Method& stored, const Sizes& shared_arenas) {
    Method method{.name = text_of(stored.name()), .arena_bytes = arenas_of(stored)};
    for (size_t i = 0; i < std::min(method.arena_bytes.size(), shared_arenas.size()); ++i) {
      method.arena_bytes[i] = std::max(method.arena_bytes[i], shared_arenas[i]);
    }
    if (const wire::Nesting* nesting = stored.nesting()) {
      method.argument_nesting = text_of(nesting->arguments());
      method.result_nesting = text_of(nesting->results());
    }
    const uint32_t count = count_of(stored.values());
    for (uint32_t i = 0; i < count; ++i)
      method.values.push_back(value(*stored.values()->Get(i), count, method.arena_bytes));
    for (const Value& value : method.values) check_list(method, value);
    method.inputs = ids(stored.inputs(), count);
    method.outputs = ids(stored.outputs(), count);
    for (uint32_t i = 0; i < count_of(stored.kernels()); ++i) {
      const std::string overload = text_of(stored.kernels()->Get(i)->overload());
      method.kernels.push_back(text_of(stored.kernels()->Get(i)->name()) + (overload.empty() ? "" : "." + overload));
    }
    for (uint32_t i = 0; i < count_of(stored.delegates()); ++i) {
      method.delegates.push_back(delegate(*stored.delegates()->Get(i)));
    }
    expect(count_of(stored.sequences()) == 1, "a method does not have exactly one chain of instructions");
    const auto* instructions = stored.sequences()->Get(0)->instructions();
    for (uint32_t i = 0; i < count_of(instructions); ++i) {
      method.instructions.push_back(instruction(*instructions->Get(i), method, count_of(instructions)));
    }
    return method;
  }

  Bytes file_;
  int64_t budget_;
  Bytes segments_ = part_of(file_, 0, 0);
  const wire::Program* root_ = nullptr;
  std::map<std::string, Bytes> named_;
};

}  // namespace

bool is_program(const std::string& path) {
  const InputFile file(path);
  // "ET" and then two digits, which count changes that break the format.
  const std::string mark = file.size() < FileHeader::kOffset ? "" : file.read_text(4, 4);
  return mark.starts_with("ET") && mark.find_first_not_of("0123456789", 2) == std::string::npos;
}

Program read_program(const std::string& path) {
  require<FileError>(is_program(path), "'{}' is not an ExecuTorch program.", path);
  const InputFile file(path);
  const Bytes bytes = Tensor::empty(DType::UInt8, {file.size()});
  file.read(0, file.size(), bytes.bytes());
  try {
    return ProgramReader(bytes).read();
  } catch (const UnsupportedError&) {
    throw;
  } catch (const Error& error) {
    fail<FileError>("'{}' is damaged or truncated: {}.", path, error.what());
  }
}

}  // namespace kiln::pte
