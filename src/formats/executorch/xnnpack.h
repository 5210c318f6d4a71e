#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "core/window.h"

// The graph that an ExecuTorch program hands to XNNPACK. Images are [batch, rows, columns, channels].
namespace kiln::xnn {

constexpr std::string_view kBackend = "XnnpackBackend";
constexpr int kMaxRank = 6;
constexpr int kMaxConcatParts = 5;
constexpr int kMaxArguments = 4096;

/// Numbered as in the file.
// clang-format off
enum class Kind : uint8_t {
  Add = 1, FullyConnected, Softmax, Sigmoid, Transpose, Clamp, Convolution, Divide, Bilinear, Pad, AveragePool, Minimum,
  Depthwise, MaxPool, Multiply, Subtract, Floor, Convert, GlobalAverage, Reshape, ArgMaxPool, Sqrt, Ceiling, HardSwish,
  LeakyRelu, Maximum, Negate, Square, Elu, Abs, Prelu, Concat2, Concat3, Concat4, Slice,
  BatchMatMul = 37, Concat5, Deconvolution, Rsqrt, Log, Gelu, Tanh, Exp, Sin, Copy, Cos, GeluTanh,
};
// clang-format on

std::string to_text(Kind kind);

/// For two to `kMaxConcatParts` parts.
constexpr Kind concatenation_of(size_t parts) {
  constexpr Kind kKinds[] = {Kind::Concat2, Kind::Concat3, Kind::Concat4, Kind::Concat5};
  return kKinds[parts - 2];
}

/// A fully connected layer's weights are then [in, out], and a batched product's second operand [.., columns, depth].
constexpr uint32_t kTransposed = 1;
constexpr uint32_t kAlignCorners = 8;
constexpr uint32_t kKeepAxes = 64;

struct Node {
  Kind kind;
  /// Indices of values. A layer's are its data, its weights and perhaps a bias.
  std::vector<int> inputs;
  std::vector<int> outputs;
  uint32_t flags = 0;
  /// The result is clamped to these.
  float min = -std::numeric_limits<float>::infinity();
  float max = std::numeric_limits<float>::infinity();
  /// A slope, ELU's alpha, or the padding's value.
  float factor = 0;
  /// A transposition's order, a concatenation's axis, where a slice starts, or the padding before each axis.
  Sizes first;
  /// The sizes of a kernel, a resized image, a reshaped tensor or a slice, where zero leaves one open; or the padding
  /// after each axis.
  Sizes sizes;
  Window window;
  int64_t groups = 1;
  int64_t group_inputs = 0;
  int64_t group_outputs = 0;
  /// What a deconvolution adds to its result's rows and columns.
  Sizes extra{0, 0};
};

constexpr int64_t kGroupAlignment = 32;

/// How integers stand for reals: `(number - zero_point) * scale`.
struct Quantization {
  /// Dynamic values are rounded as the graph runs, and live only between a conversion and the layers that read it.
  enum class Scheme : uint8_t { PerTensor, PerChannel, PerGroup, Dynamic };

  Scheme scheme = Scheme::PerTensor;
  /// One float32, a row of them for the channels, or bfloat16 [channels, groups]. All are positive and normal.
  Tensor scales;
  int64_t zero_point = 0;
  /// The channels' axis. For a dynamic value, how many of its last axes share a scale.
  int64_t axis = 0;
  /// Whether a matrix holds two numbers in each byte of a row, the first lowest, each with 8 added.
  bool is_packed = false;
};

struct Value {
  DType dtype = DType::Float32;
  /// The largest, where they vary.
  Sizes sizes;
  Tensor constant;
  std::optional<Quantization> quantization;
  /// Its position among the call's arguments, which are the inputs and then the outputs.
  std::optional<int> argument;
  bool is_output = false;
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
};

}  // namespace kiln::xnn
