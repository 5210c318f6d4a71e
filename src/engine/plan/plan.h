#pragma once

#include <array>
#include <map>
#include <optional>
#include <variant>

#include "core/number_format.h"
#include "engine/plan/weight_facts.h"
#include "ir/graph.h"

// The first stage of planning, done once for a graph: its steps, and how every value lies in memory. It is plain data,
// whose sizes and strides are still expressions. A back end's binding is the second stage.
namespace kiln::engine {

enum class Storage : uint8_t { Arena, Input, Output, State, Constant };

struct Buffer {
  Storage storage;
  Type type;
  /// Which input, output, state or pooled constant it is.
  int index = 0;
};

/// A value as a window on a buffer, which is why permuting, slicing and broadcasting cost nothing.
struct View {
  int buffer = -1;
  DType dtype = DType::Float32;
  Dim offset;
  Shape shape;
  Shape strides;
};

/// Arithmetic in float32 or float64 on numbered values: the inputs, then the constants, then each instruction's result.
/// Truth values are 0 and 1.
struct Formula {
  struct Instruction {
    Op op;
    /// Whether a product has its third operand added to it.
    bool adds;
    /// An operator with fewer operands repeats its first. Clamp's last two are its bounds.
    std::array<int, 3> operands;
    /// What a cast rounds to.
    DType dtype = DType::Float32;
  };
  struct Output {
    int value;
    /// Whether elements that the output's strides send to one place are added up.
    bool sums;
  };

  DType dtype = DType::Float32;
  int inputs = 0;
  std::vector<double> constants;
  std::vector<Instruction> instructions;
  std::vector<Output> outputs;
};

/// The weights of a layer, whose view counts numbers of their format. The other fields are places among its reads.
struct WeightType {
  Format format = Format::Float32;
  /// How many weights along the depth share a scale and a zero point, which are then [groups, outputs]. With zero,
  /// each output channel has one scale and no zero point.
  int64_t group_size = 0;
  int scales = -1;
  int zero_points = -1;
  WeightFacts facts;
};

/// The rounding of a layer's input to the 256 values of a byte: `round(x * factor) + zero_point`.
struct InputQuantization {
  /// The place of a factor for each input channel.
  int factors;
  int zero_point;
};

/// A convolution or matrix product: `activation(product * scale + bias + addend)`. It reads the input and the weights
/// first, and the other arrays at these places.
struct LayerStep {
  Op op;
  Attributes attributes;
  WeightType weights;
  std::optional<InputQuantization> input;
  /// For a mixture of experts, the place of each row's choice. The weights and their scales are then stacks.
  int experts = -1;
  int scale = -1;
  int bias = -1;
  int addend = -1;
  std::optional<Op> activation;
  /// For a clamp.
  float min = 0;
  float max = 0;

  bool has_epilogue() const { return scale >= 0 || bias >= 0 || addend >= 0 || activation; }
};

struct CopyStep {};

/// One pass over views of one shape.
struct LoopStep {
  Formula formula;
};

/// One operator on a kernel of its own. A softmax or search is dense, and a norm has dense rows. Pooling is dense, and
/// channels last unless it is marked `planar`.
struct OperatorStep {
  Op op;
  Attributes attributes;
};

/// One pointwise operator on integers, or a check of indices, over views of one shape.
struct IntegerStep : OperatorStep {};

/// One operator on the reference interpreter, over dense arrays in row-major order.
struct ReferenceStep : OperatorStep {};

/// Masked attention over a KV cache, whose keys after the last that the mask lets through need not be read.
struct CachedAttentionStep : OperatorStep {};

/// A reduction, scan or sort along the axes from `first` up to `end` of dense arrays in row-major order.
struct ReductionStep : OperatorStep {
  int64_t first = 0;
  int64_t end = 0;
  /// Whether a scan starts from the end.
  bool reversed = false;
  /// A sort gives as many ranks as its result holds, from this one on or, with a second read, from each lane's own.
  Dim first_rank;
};

/// Reads the original, perhaps indices, and new elements for `window`, a view on the result.
struct UpdateStep : OperatorStep {
  View window;
};

struct Step;

/// A depthwise convolution with the convolution before it, and the projection or channel sums after it. Its reads are
/// theirs in turn, and so are its writes. They may run one by one.
struct BlockStep {
  std::vector<Step> parts;
  size_t depthwise;
};

/// A matrix product, and the loop that reads it at the place `product` to make new state. They may run a band of rows
/// at a time. Its reads are the product's, and then the loop's others.
struct BandedStep {
  std::vector<Step> parts;
  size_t product;
};

/// The most arrays that such a loop has.
constexpr size_t kMaxBandedArrays = 32;

using Work = std::variant<CopyStep, LayerStep, LoopStep, OperatorStep, IntegerStep, ReferenceStep, CachedAttentionStep,
                          ReductionStep, UpdateStep, BlockStep, BandedStep>;

struct Step {
  /// The operators that it performs, such as "conv+add+clamp".
  std::string operators;
  std::shared_ptr<const Origin> origin;
  std::vector<View> reads;
  std::vector<View> writes;
  Work work;
  /// The reads whose memory a write with the same strides may take over.
  std::vector<int> overwritable;
  /// Whether the data can make it refuse the call. No state is written before the last such step.
  bool can_refuse = false;

  const LayerStep* layer() const { return std::get_if<LayerStep>(&work); }
  const LoopStep* loop() const { return std::get_if<LoopStep>(&work); }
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
  /// Whether calls change only parts of it, so that most of it may never be touched.
  bool is_cache = false;
};

using StateSlots = std::map<std::string, StateSlot>;

}  // namespace kiln::engine
