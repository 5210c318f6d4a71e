#pragma once

#include <export/litert/schema_generated.h>

#include "export/common/emitter.h"

namespace kiln::litert {

using exporting::Slot;
using wire::Kernel;

/// An optional input that is left out.
constexpr Slot kAbsent = -1;

wire::Element element_of(DType dtype);

struct Options {
  Options() = default;
  template <class Table>
  Options(flatbuffers::Offset<Table> made)  // NOLINT(google-explicit-constructor): any table of options will do
      : kind(wire::OptionsTraits<Table>::enum_value), table(made.Union()) {}

  wire::Options kind = wire::Options::NONE;
  flatbuffers::Offset<void> table;
};

/// How a tensor's integers stand for reals. It is all empty if they do not.
struct Quantization {
  /// One, or one for each place on `axis`.
  std::vector<float> scales;
  int64_t zero_point = 0;
  int axis = 0;
  /// In their place, a float16 tensor with a scale for each block of a row.
  Slot block_scales = kAbsent;

  bool operator==(const Quantization&) const = default;
};

struct TensorEntry {
  std::string name;
  wire::Element element;
  /// With -1 for each dynamic size.
  Sizes shape;
  /// The shape that the runtime plans for until it is told another.
  Sizes first_shape;
  /// Defined for a constant.
  Tensor value;
  Quantization quantization;
};

struct Step {
  Kernel kernel;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  Options options;
};

struct Body {
  std::string name;
  /// Whether it is a method, whose inputs and outputs go by their tensors' names.
  bool has_signature = false;
  std::vector<TensorEntry> tensors;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<Step> steps;
};

/// Joins steps to the QUANTIZE and DEQUANTIZE steps around them.
void use_integer_kernels(Body& body);

/// Copies each operand that LiteRT would overwrite while another step still needs its memory.
void guard_shared_memory(Body& body);

/// A .tflite file in the making.
class Document {
 public:
  flatbuffers::FlatBufferBuilder& builder() { return builder_; }
  std::deque<Body>& bodies() { return bodies_; }

  void save(const std::string& path, const std::map<std::string, std::string>& metadata);

 private:
  /// Equal constants share one.
  uint32_t buffer_for(const Tensor& value);
  flatbuffers::Offset<wire::Scaling> encode_scaling(const TensorEntry& tensor, const Body& body);
  flatbuffers::Offset<wire::Body> encode(const Body& body);
  flatbuffers::Offset<wire::Entry> encode_signature(uint32_t index);

  flatbuffers::FlatBufferBuilder builder_;
  std::deque<Body> bodies_;
  std::vector<Kernel> kernels_;
  /// The first buffer of a file is always empty, and is not among these.
  std::vector<Tensor> buffers_;
  std::map<std::string, uint32_t> known_buffers_;
  /// By length and value. Weights need a zero point for each channel, which would outweigh a depthwise kernel.
  std::map<std::pair<size_t, int64_t>, flatbuffers::Offset<flatbuffers::Vector<int64_t>>> zero_points_;
};

}  // namespace kiln::litert
