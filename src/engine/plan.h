#pragma once

#include <functional>
#include <map>

#include "ir/graph.h"
#include "kernels/machine.h"

// The first stage of planning, done once for a graph: its steps, and how every value lies in memory. Sizes and
// strides are still expressions; `Binding` is the second stage.
namespace kiln::engine {

enum class Storage : uint8_t { Arena, Input, Output, State, Constant };

struct Buffer {
  Storage storage;
  Type type;
  /// Which input, output or state it is.
  int index = 0;
  Tensor constant;
};

/// A value as a window on a buffer, which is why permuting, slicing and broadcasting cost nothing.
struct View {
  int buffer = -1;
  DType dtype = DType::Float32;
  Dim offset;
  Shape shape;
  Shape strides;
};

/// A view whose sizes are known.
struct Array {
  DType dtype;
  int64_t offset;
  Sizes shape;
  Sizes strides;
  /// The whole buffer, if it is a constant.
  const Tensor* constant;

  int64_t size() const { return element_count(shape); }
};

/// Where a step's arrays are on this call: those it reads, then those it writes.
struct Frame {
  void* const* arrays;
  std::byte* scratch;
  /// The next layer's `first_reads`, or null.
  const kernels::Prefetch* upcoming = nullptr;

  template <class T = float>
  T* at(size_t index) const {
    return static_cast<T*>(arrays[index]);
  }
};

/// A step with its kernel chosen.
struct Launch {
  std::string kernel;
  std::function<void(const Frame&)> run;
  int64_t scratch_bytes = 0;
  double flops = 0;
  /// The weights that each thread starts on, which the layer before asks for. May be empty.
  std::vector<kernels::Prefetch> first_reads;
};

struct Settings {
  kernels::Machine machine;
  bool winograd = true;
  bool low_memory = false;
  /// Whether products may round their operands to bfloat16.
  bool bf16_products = false;
};

class Packings;

/// What a step sees when it is bound.
struct Site {
  std::span<const Array> arrays;
  SymbolValues symbols;
  const Settings& settings;
  Packings& packings;

  const Array& operator[](size_t index) const { return arrays[index]; }
  const kernels::Machine& machine() const { return settings.machine; }
};

/// What the passes that join steps need to know of one: a bare matrix product, a loop with no sums, a bare sum, or none
/// of these.
enum class StepForm : uint8_t { Other, Product, Elementwise, Sum };

struct LayerStep;

struct Step {
  /// The operators that it performs, such as "conv+add+clamp".
  std::string operators;
  std::shared_ptr<const Origin> origin;
  std::vector<View> reads;
  std::vector<View> writes;
  std::function<Launch(const Site&)> bind;
  /// The reads whose memory a write with the same strides may take over.
  std::vector<int> overwritable;
  /// Whether the data can make it refuse the call. No state is written before the last such step.
  bool can_refuse = false;
  StepForm form = StepForm::Other;
  /// For a convolution or matrix product.
  std::shared_ptr<const LayerStep> layer;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Type> outputs;
};

/// Where a piece of state is kept, and the order of its axes there, outermost first.
struct StateSlot {
  int index;
  Type type;
  Sizes order;
};

using StateSlots = std::map<std::string, StateSlot>;

/// Whether a composite has a kernel of its own. The others must be expanded before planning.
bool runs_whole(const Node& node);

Plan make_plan(const Graph& graph, const StateSlots& state);

}  // namespace kiln::engine
