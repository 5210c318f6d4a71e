#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "formats/executorch/xnnpack.h"

// An ExecuTorch program (a .pte file) as plain data. Each method is a table of values, and instructions that name
// values by their index.
namespace kiln::pte {

/// A training method's gradients, parameters and their names are told by the methods with these before its own name.
constexpr std::string_view kGradientsPrefix = "__et_training_gradients_index_";
constexpr std::string_view kParametersPrefix = "__et_training_parameters_index_";
constexpr std::string_view kNamesPrefix = "__et_training_fqn_";
/// The last method, which does nothing and alone asks for the whole arena of the state that the others share. They then
/// load only where arenas are shared, since each is as large as any method needs.
constexpr std::string_view kSharedStateMethod = "kiln_needs_shared_arenas";

/// A language model for the stock runner tells with these how many tokens one call reads, how many its cache holds, and
/// which ones end a text.
constexpr std::string_view kMostTokensMethod = "get_max_seq_len";
constexpr std::string_view kCacheLengthMethod = "get_max_context_len";
constexpr std::string_view kEndTokensMethod = "get_eos_ids";

/// In a language model that Kiln wrote, this method gives the metadata, tokenizer included, as a JSON object.
constexpr std::string_view kMetadataMethod = "kiln_metadata";

/// Where the runtime puts a planned tensor. Arenas count from 1.
struct Place {
  int64_t arena;
  int64_t offset;

  auto operator<=>(const Place&) const = default;
};

struct TensorValue {
  DType dtype = DType::Float32;
  /// The largest, if it `is_dynamic`.
  Sizes sizes;
  bool is_dynamic = false;
  /// The axes as they lie in memory, outermost first.
  Sizes order;
  std::optional<Place> place;
  /// With its axes in `order`: the initial value if it has a place, and otherwise a constant.
  Tensor data;
  std::string name;
  /// Why Kiln cannot compute with it, if it cannot.
  std::string obstacle;
};

struct IntegerList {
  std::vector<int> ids;
};

struct TensorList {
  std::vector<int> ids;
  /// Then an id may be -1, or that of nothing.
  bool may_hold_none = false;
};

using Value = std::variant<std::monostate, int64_t, bool, double, std::string, TensorValue, IntegerList,
                           std::vector<double>, std::vector<bool>, TensorList>;

enum class Action : uint8_t { Kernel, Delegate, Move, JumpUnless, Release };

struct Instruction {
  Action action;
  /// The index of a kernel, a delegate or the instruction to jump to.
  int target = 0;
  /// A kernel's are those of its schema, and then what it returns. A move's are its source and target.
  std::vector<int> arguments;
};

struct Delegate {
  std::string backend;
  /// Only for XNNPACK.
  xnn::Graph graph;
  /// Why Kiln cannot compute with it, if it cannot.
  std::string obstacle;
};

struct Method {
  std::string name;
  std::vector<Value> values;
  std::vector<int> inputs;
  std::vector<int> outputs;
  /// Such as "aten::add.out".
  std::vector<std::string> kernels;
  std::vector<Delegate> delegates;
  std::vector<Instruction> instructions;
  /// From arena 1 on.
  Sizes arena_bytes;
  /// PyTorch's JSON for how the inputs and outputs nest. Either may be empty.
  std::string argument_nesting;
  std::string result_nesting;
};

struct Program {
  std::vector<Method> methods;
};

/// At its largest.
int64_t bytes_of(const TensorValue& tensor);

/// The values, with each list of values replaced by its items.
std::vector<int> with_items(const std::vector<Value>& values, const std::vector<int>& ids);

/// Writes atomically. Equal constants are stored once.
void write_program(const Program& program, const std::string& path);

/// Going by its first bytes.
bool is_program(const std::string& path);

/// Every index in the result is in range, and every list holds the kind of value that it should. Throws FileError.
Program read_program(const std::string& path);

}  // namespace kiln::pte
