#include "export/litert/document.h"

#include <algorithm>

#include "core/files.h"
#include "core/integers.h"

namespace kiln::litert {
namespace {

using flatbuffers::Offset;

constexpr uint32_t kFormatVersion = 3;
constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxFlatBufferBytes = (int64_t{1} << 31) - (1 << 20);
// The shape rules of some kernels read small constants before the rest of the file is mapped.
constexpr int64_t kMinExternalBytes = 1024;

std::vector<int32_t> narrowed(const Sizes& sizes) {
  require<UnsupportedError>(std::ranges::all_of(sizes, [](int64_t size) { return std::in_range<int32_t>(size); }),
                            "LiteRT cannot hold a tensor of shape {}: each size must be under 2^31.", sizes);
  return {sizes.begin(), sizes.end()};
}

Offset<wire::KernelUse> encode_kernel(flatbuffers::FlatBufferBuilder& builder, Kernel kernel) {
  const auto short_code = static_cast<int8_t>(std::min(static_cast<int>(kernel), INT8_MAX));
  return wire::CreateKernelUse(builder, short_code, kernel == Kernel::Broadcast ? 2 : 1, kernel);
}

}  // namespace

wire::Element element_of(DType dtype) {
  using enum wire::Element;
  constexpr wire::Element kElements[] = {Bool, UInt8, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64};
  return kElements[static_cast<int>(dtype)];
}

uint32_t Document::buffer_for(const Tensor& value) {
  const auto [entry, is_new] = known_buffers_.try_emplace(exporting::constant_key(value), buffers_.size() + 1);
  if (is_new) buffers_.push_back(value);
  return entry->second;
}

Offset<wire::Scaling> Document::encode_scaling(const TensorEntry& tensor, const Body& body) {
  const auto& [scales, zero_point, axis, block_scales] = tensor.quantization;
  if (block_scales != kAbsent) {
    const auto size = static_cast<int>(tensor.shape[1] / body.tensors[block_scales].shape[1]);
    const auto blocks = wire::CreateBlockScaling(builder_, block_scales, kAbsent, size);
    return wire::CreateScaling(builder_, 0, 0, wire::ScalingDetails::BlockScaling, blocks.Union());
  }
  if (scales.empty()) return {};
  auto& zero_points = zero_points_[{scales.size(), zero_point}];
  if (zero_points.IsNull()) zero_points = builder_.CreateVector(Sizes(scales.size(), zero_point));
  return wire::CreateScaling(builder_, builder_.CreateVector(scales), zero_points, wire::ScalingDetails::NONE, 0, axis);
}

Offset<wire::Body> Document::encode(const Body& body) {
  std::vector<Offset<wire::TensorInfo>> tensors;
  for (const TensorEntry& tensor : body.tensors) {
    const std::vector<int32_t> shape = narrowed(tensor.first_shape);
    const std::vector<int32_t> dynamic = narrowed(tensor.shape);
    const uint32_t buffer = tensor.value.defined() ? buffer_for(tensor.value) : 0;
    tensors.push_back(wire::CreateTensorInfoDirect(builder_, &shape, tensor.element, buffer, tensor.name.c_str(),
                                                   encode_scaling(tensor, body), dynamic == shape ? nullptr : &dynamic,
                                                   true));
  }
  std::vector<Offset<wire::Step>> steps;
  for (const auto& [kernel, inputs, outputs, options] : body.steps) {
    if (std::ranges::count(kernels_, kernel) == 0) kernels_.push_back(kernel);
    const auto index = static_cast<uint32_t>(std::ranges::find(kernels_, kernel) - kernels_.begin());
    steps.push_back(wire::CreateStepDirect(builder_, index, &inputs, &outputs, options.kind, options.table));
  }
  return wire::CreateBodyDirect(builder_, &tensors, &body.inputs, &body.outputs, &steps, body.name.c_str());
}

Offset<wire::Entry> Document::encode_signature(uint32_t index) {
  const Body& body = bodies_[index];
  const auto ports = [&](const std::vector<Slot>& slots) {
    std::vector<Offset<wire::Port>> result;
    result.reserve(slots.size());
    for (const Slot slot : slots)
      result.push_back(wire::CreatePortDirect(builder_, body.tensors[slot].name.c_str(), slot));
    return result;
  };
  const auto inputs = ports(body.inputs);
  const auto outputs = ports(body.outputs);
  return wire::CreateEntryDirect(builder_, &inputs, &outputs, body.name.c_str(), index);
}

void Document::save(const std::string& path, const std::map<std::string, std::string>& metadata) {
  std::vector<Offset<wire::Note>> notes;
  for (const auto& [key, text] : metadata) {
    const Tensor value = Tensor::gather(DType::UInt8, {std::ssize(text)}, {1}, text.data());
    notes.push_back(wire::CreateNoteDirect(builder_, key.c_str(), buffer_for(value)));
  }
  std::vector<Offset<wire::Body>> bodies;
  std::vector<Offset<wire::Entry>> entries;
  for (Body& body : bodies_) {
    use_integer_kernels(body);
    guard_shared_memory(body);
    if (body.has_signature) entries.push_back(encode_signature(static_cast<uint32_t>(bodies.size())));
    bodies.push_back(encode(body));
  }
  std::vector<Offset<wire::KernelUse>> kernels;
  for (const Kernel kernel : kernels_) kernels.push_back(encode_kernel(builder_, kernel));

  // Upper bounds on the FlatBuffer's size, without the large buffers and with them.
  int64_t offset =
      round_up(builder_.GetSize() + 8 * std::ssize(kernels) + 8 * std::ssize(bodies_) + (1 << 16), kAlignment);
  int64_t large_bytes = 0;
  for (const Tensor& value : buffers_) {
    offset += 2 * kAlignment;
    (value.byte_size() < kMinExternalBytes ? offset : large_bytes) += round_up(value.byte_size(), kAlignment);
  }
  const bool overflows = offset + large_bytes > kMaxFlatBufferBytes;
  std::vector<Offset<wire::Buffer>> buffers{wire::CreateBuffer(builder_)};
  std::vector<std::pair<int64_t, Tensor>> appended;
  for (const Tensor& value : buffers_) {
    if (overflows && value.byte_size() >= kMinExternalBytes) {
      buffers.push_back(wire::CreateBuffer(builder_, 0, offset, value.byte_size()));
      appended.emplace_back(offset, value);
      offset += round_up(value.byte_size(), kAlignment);
    } else {
      builder_.ForceVectorAlignment(value.byte_size(), 1, kAlignment / 4);
      buffers.push_back(wire::CreateBuffer(builder_, builder_.CreateVector(value.data<uint8_t>(), value.byte_size())));
    }
  }
  wire::FinishFileBuffer(builder_, wire::CreateFileDirect(builder_, kFormatVersion, &kernels, &bodies, "Kiln", &buffers,
                                                          &notes, &entries));

  AtomicFile file(path);
  int64_t written = builder_.GetSize();
  file.write(std::as_bytes(std::span(builder_.GetBufferPointer(), written)));
  for (const auto& [start, value] : appended) {
    file.write(std::string(start - written, '\0'));
    file.write(std::span(value.bytes(), value.byte_size()));
    written = start + value.byte_size();
  }
  if (overflows) file.write(std::string(kAlignment, '\0'));  // XNNPACK reads a little past a tensor's end
  file.commit_reproducible();
}

}  // namespace kiln::litert
