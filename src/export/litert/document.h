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

struct TensorEntry {
  std::string name;
  wire::Element element;
  /// With -1 for each dynamic size.
  Sizes shape;
  /// The shape that the runtime plans for until it is told another.
  Sizes first_shape;
  uint32_t buffer = 0;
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

/// Copies each operand that LiteRT would overwrite while another step still needs its memory.
void guard_shared_memory(Body& body);

/// A .tflite file in the making.
class Document {
 public:
  flatbuffers::FlatBufferBuilder& builder() { return builder_; }
  std::deque<Body>& bodies() { return bodies_; }

  /// Equal constants share one.
  uint32_t buffer_for(const Tensor& value);
  void save(const std::string& path, const std::map<std::string, std::string>& metadata);

 private:
  flatbuffers::Offset<wire::Body> encode(const Body& body);
  flatbuffers::Offset<wire::Entry> encode_signature(uint32_t index);

  flatbuffers::FlatBufferBuilder builder_;
  std::deque<Body> bodies_;
  std::vector<Kernel> kernels_;
  /// The first buffer of a file is always empty, and is not among these.
  std::vector<Tensor> buffers_;
  std::map<std::string, uint32_t> known_buffers_;
};

}  // namespace kiln::litert
