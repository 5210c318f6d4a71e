#include <formats/executorch/program_generated.h>

#include "core/format.h"
#include "core/integers.h"
#include "formats/executorch/layout.h"
#include "formats/executorch/segments.h"

namespace kiln::pte {
namespace {

using flatbuffers::Offset;

class ProgramWriter {
 public:
  void write(const Program& program, const std::string& path) {
    std::vector<Offset<wire::Method>> methods;
    for (const Method& method : program.methods) methods.push_back(add_method(method));
    const Sizes starts = segments_.starts();
    std::vector<Offset<wire::Segment>> segments;
    for (size_t i = 0; i < segments_.all().size(); ++i) {
      segments.push_back(wire::CreateSegment(out_, starts[i], segments_.all()[i].bytes));
    }
    std::vector<Offset<wire::NamedSegment>> named;
    for (const auto& [key, segment] : named_)
      named.push_back(wire::CreateNamedSegmentDirect(out_, key.c_str(), segment));
    const std::vector<Offset<wire::Bytes>> none;
    const Offset<wire::DataTable> constants = add_table(constants_);
    const std::vector initial{add_table(initial_data_)};
    wire::FinishProgramBuffer(
        out_, wire::CreateProgramDirect(out_, 0, &methods, &none, &none, &segments, constants, &initial, &named));

    AtomicFile file(path);
    file.write(with_header(starts.back()));
    segments_.write(file);
    file.commit_reproducible();
  }

 private:
  // Offsets in a flatbuffer are relative, so only the root's has to change to make room for the header.
  std::string with_header(int64_t segments_bytes) const {
    std::string bytes(reinterpret_cast<const char*>(out_.GetBufferPointer()), out_.GetSize());
    FileHeader header;
    header.program_bytes = bytes.size() + sizeof(header);
    header.segments_offset = round_up(static_cast<int64_t>(header.program_bytes), Segments::kAlignment);
    header.segments_bytes = segments_bytes;
    flatbuffers::WriteScalar<uint32_t>(bytes.data(), flatbuffers::ReadScalar<uint32_t>(bytes.data()) + sizeof(header));
    bytes.insert(FileHeader::kOffset, reinterpret_cast<const char*>(&header), sizeof(header));
    bytes.resize(header.segments_offset);
    return bytes;
  }

  Offset<wire::DataTable> add_table(uint32_t segment) {
    std::vector<uint64_t> offsets = segments_.all()[segment].offsets;
    offsets.insert(offsets.begin(), 0);
    return wire::CreateDataTableDirect(out_, segment, &offsets);
  }

  Offset<wire::Tensor> add_tensor(const TensorValue& tensor) {
    const uint32_t data =
        tensor.data.defined() ? 1 + segments_.add_part(tensor.place ? initial_data_ : constants_, tensor.data) : 0;
    Offset<wire::Place> place;
    if (tensor.place) {
      place = wire::CreatePlace(out_, tensor.place->arena, tensor.place->offset, tensor.place->offset >> 32);
    }
    Offset<wire::Naming> naming;
    if (!tensor.name.empty()) naming = wire::CreateNaming(out_, 0, out_.CreateString(tensor.name));
    const auto sizes = narrowed<int32_t>(tensor.sizes);
    const auto order = narrowed<uint8_t>(tensor.order);
    return wire::CreateTensorDirect(out_, static_cast<wire::Element>(code_of(tensor.dtype)), 0, &sizes, &order, data,
                                    place, tensor.is_dynamic ? wire::Sizing::Bounded : wire::Sizing::Fixed, naming);
  }

  template <class Table>
  Offset<wire::Value> holding(Offset<Table> content) {
    return wire::CreateValue(out_, wire::ContentTraits<Table>::enum_value, content.Union());
  }

  Offset<wire::Value> add(std::monostate /*nothing*/) { return holding(wire::CreateNothing(out_)); }
  Offset<wire::Value> add(int64_t number) { return holding(wire::CreateInteger(out_, number)); }
  Offset<wire::Value> add(bool truth) { return holding(wire::CreateTruth(out_, truth)); }
  Offset<wire::Value> add(const std::string& text) { return holding(wire::CreateText(out_, out_.CreateString(text))); }
  Offset<wire::Value> add(const TensorValue& tensor) { return holding(add_tensor(tensor)); }
  Offset<wire::Value> add(const std::vector<double>& reals) { return holding(wire::CreateRealsDirect(out_, &reals)); }

  Offset<wire::Value> add(double number) {
    out_.ForceDefaults(true);  // or -0.0 would be left out as equal to the default
    const Offset<wire::Real> real = wire::CreateReal(out_, number);
    out_.ForceDefaults(false);
    return holding(real);
  }

  Offset<wire::Value> add(const IntegerList& list) {
    return holding(wire::CreateIntegers(out_, out_.CreateVector(narrowed<int64_t>(list.ids))));
  }

  Offset<wire::Value> add(const std::vector<bool>& truths) {
    return holding(wire::CreateTruths(out_, out_.CreateVector(truths)));
  }

  Offset<wire::Value> add(const TensorList& list) {
    if (list.may_hold_none) return holding(wire::CreateOptionalTensorsDirect(out_, &list.ids));
    return holding(wire::CreateTensorsDirect(out_, &list.ids));
  }

  Offset<void> add_action(const Instruction& instruction) {
    const std::vector<int>& arguments = instruction.arguments;
    switch (instruction.action) {
      case Action::Kernel: return wire::CreateCallKernelDirect(out_, instruction.target, &arguments).Union();
      case Action::Delegate: return wire::CreateCallDelegateDirect(out_, instruction.target, &arguments).Union();
      case Action::Move: return wire::CreateMove(out_, arguments[0], arguments[1]).Union();
      case Action::JumpUnless: return wire::CreateJumpUnless(out_, arguments[0], instruction.target).Union();
      case Action::Release: return wire::CreateRelease(out_, arguments[0]).Union();
    }
    return {};
  }

  Offset<wire::Delegate> add_delegate(const Delegate& delegate) {
    std::vector<uint8_t> bytes = encode_payload(delegate.graph, [&](const Tensor& constant, const std::string& use) {
      const std::string digest = digest_of(constant);
      return named_.try_emplace(digest + ":" + use, segments_.add_alone(constant, digest)).first->first;
    });
    const Tensor payload = Tensor::borrow(DType::UInt8, {std::ssize(bytes)}, bytes.data()).clone();
    const uint32_t segment = segments_.add_alone(payload, digest_of(payload));
    const std::vector<Offset<wire::Setting>> settings;
    return wire::CreateDelegateDirect(out_, delegate.backend.c_str(),
                                      wire::CreatePayloadLocation(out_, wire::Storage::Segment, segment), &settings);
  }

  Offset<wire::Method> add_method(const Method& method) {
    std::vector<Offset<wire::Value>> values;
    for (const Value& value : method.values) values.push_back(std::visit([&](const auto& v) { return add(v); }, value));
    std::vector<Offset<wire::Instruction>> instructions;
    for (const Instruction& instruction : method.instructions) {
      const auto action = static_cast<wire::Action>(static_cast<int>(instruction.action) + 1);
      instructions.push_back(wire::CreateInstruction(out_, action, add_action(instruction)));
    }
    std::vector<Offset<wire::KernelName>> kernels;
    for (const std::string& kernel : method.kernels) {
      const size_t dot = kernel.find('.');
      const std::string overload = dot == std::string::npos ? "" : kernel.substr(dot + 1);
      kernels.push_back(wire::CreateKernelNameDirect(out_, kernel.substr(0, dot).c_str(), overload.c_str()));
    }
    std::vector<Offset<wire::Delegate>> delegates;
    for (const Delegate& delegate : method.delegates) delegates.push_back(add_delegate(delegate));
    const std::vector sequences{wire::CreateSequenceDirect(out_, &method.inputs, &method.outputs, &instructions)};
    Sizes arenas = method.arena_bytes;
    arenas.insert(arenas.begin(), 0);
    const auto nesting =
        wire::CreateNestingDirect(out_, method.argument_nesting.c_str(), method.result_nesting.c_str());
    return wire::CreateMethodDirect(out_, method.name.c_str(), nesting, &values, &method.inputs, &method.outputs,
                                    &sequences, &kernels, &delegates, &arenas);
  }

  flatbuffers::FlatBufferBuilder out_;
  Segments segments_;
  uint32_t constants_ = segments_.add();
  uint32_t initial_data_ = segments_.add();
  std::map<std::string, uint32_t> named_;
};

}  // namespace

void write_program(const Program& program, const std::string& path) { ProgramWriter().write(program, path); }

}  // namespace kiln::pte
