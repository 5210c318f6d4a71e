#pragma once

#include "export/common/emitter.h"

// As much of an ONNX model as Kiln writes.
namespace kiln::onnx {

using exporting::Slot;

/// An optional input that is left out.
constexpr Slot kAbsent = -1;

struct Body;
using Setting = std::pair<std::string, std::variant<int64_t, float, std::string, Sizes, std::shared_ptr<const Body>>>;

struct Step {
  std::string op;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<Setting> settings;
  /// Shown by a runtime when the step fails.
  std::string note;
  /// Whether the operator is one that ONNX Runtime adds to the standard.
  bool is_contributed = false;
};

struct Port {
  Slot slot;
  Type type;
};

struct Body {
  std::vector<Step> steps;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

struct Document {
  std::string name;
  int opset;
  Body main;
  /// By slot. They are made distinct when saved, and those of the inputs and outputs have first choice.
  std::vector<std::string> names;
  /// For an input, this is the value that it has when the caller leaves it out.
  std::map<Slot, Tensor> initializers;
  std::map<std::string, std::string> metadata;
  bool has_contributed_steps = false;
};

int64_t element_type(DType dtype);

/// Each document to its path. The weights of all go to "<first path>.data", each once, if that is asked for, if a file
/// would otherwise pass the format's limit of 2 GB, or if the files would repeat over a megabyte of them.
void save(std::span<const Document> documents, std::span<const std::string> paths, bool external_data);

}  // namespace kiln::onnx
