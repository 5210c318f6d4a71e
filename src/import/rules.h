#pragma once

#include "import/aten_call.h"
#include "ir/shape_rules.h"
#include "ir/unrolling.h"

namespace kiln {

/// What a rule returns: most often one value. An empty `Value` stands for a result that no model should read.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor): a rule reads best when it just returns its values
  Results(Value value) : values{value} {}
  Results(std::vector<Value> list) : values(std::move(list)) {}
  // NOLINTEND(google-explicit-constructor)
  Results(std::initializer_list<Value> list) : values(list) {}

  std::vector<Value> values;
};

enum class Aliasing : uint8_t {
  None,
  /// The results are views of the first argument.
  Always,
  /// They are whenever PyTorch could avoid a copy, as with `reshape`.
  WhenPossible,
  /// They are views of all the storage behind it.
  OfStorage,
  /// They are views in PyTorch but copies here, so later writes to either side are refused.
  Detached,
};

/// The importer itself handles the in-place (`add_`), `out` and copying (`view_copy`) forms, source lines, and checking
/// the results against the types that PyTorch recorded.
struct ImportRule {
  /// Overloads, separated by spaces. They are in `aten` unless they say `namespace::`; a bare name means `.default`.
  std::string_view operators;
  Results (*import)(const AtenCall&);
  Aliasing aliasing = Aliasing::None;
  bool widens = false;
};

/// A rule of several steps. It sees half precision as float32, and its results are rounded once.
constexpr ImportRule in_float32(std::string_view operators, Results (*import)(const AtenCall&)) {
  return {operators, import, Aliasing::None, true};
}

struct FoundRule {
  const ImportRule* rule = nullptr;
  Aliasing aliasing = Aliasing::None;
  bool in_place = false;
};

/// `name` is like "aten.add_.Tensor". The rule is null if there is none.
FoundRule find_rule(std::string_view name, bool for_complex = false);
/// From a name as rules write it.
std::string full_name(std::string name);

// One for each file in aten/.
namespace aten {
using Rules = std::span<const ImportRule>;
Rules arithmetic_rules();
Rules activation_rules();
Rules view_rules();
Rules creation_rules();
Rules indexing_rules();
Rules reduction_rules();
Rules matmul_rules();
Rules attention_rules();
Rules convolution_rules();
Rules pooling_rules();
Rules normalization_rules();
Rules loss_rules();
Rules random_rules();
Rules selection_rules();
Rules scattering_rules();
Rules sort_rules();
Rules special_rules();
Rules sampling_rules();
Rules resampling_rules();
Rules recurrent_rules();
Rules linalg_rules();
Rules gradient_rules();
Rules fourier_rules();
Rules complex_rules();
Rules ctc_rules();
Rules quantization_rules();
Rules fake_quantization_rules();

/// Whether the rule serves complex tensors too, once for each part.
bool is_linear(const ImportRule& rule);

// Shared between those files.
Value log_sigmoid(Value x);
Value dropout(const AtenCall& call, Value x, double probability, const Shape& mask_shape);
Value absolute_power_sum(Value x, double power, const Sizes& axes);
Value hypotenuse(Value a, Value b);
Value python_remainder(Value a, Value b);
Value floor_quotient(Value a, Value b);
/// In the recorded shape, which says whether reduced axes stay.
Value as_recorded(const AtenCall& call, Value x, size_t index = 0);
/// torch.matmul, which takes a vector on either side.
Value multiply_matrices(Value a, Value b);
Value einsum(const AtenCall& call, std::span<const Value> operands);

inline Value with_an_axis(Value x) { return x.rank() == 0 ? flatten(x) : x; }
/// The call's `index`, for the axis `dim` of `x`.
Value checked_indices(const AtenCall& call, Value x, bool wraps = false);
/// The call's `src` or `value`, one element for each of `indices`.
Value scattered_values(const AtenCall& call, Value indices);
/// The first argument as it is, for a call whose other arguments then make no difference.
Value ignoring(const AtenCall& call, std::initializer_list<std::string_view> names);
/// How often each of a row of indices occurs in it.
Value frequencies(Value indices, const Dim& size);
/// An embedding's rows, with the gradient that the call's `padding_idx` and `scale_grad_by_freq` ask for.
Value looked_up(const AtenCall& call, Value table, Value indices);

Value count_true(Value mask);
/// The flat positions of the first `count` true elements, and then `filler`.
Value positions_of_true(Value mask, const Dim& count, int64_t filler = 0);
/// For each position up to `length`, how many of `starts` are at or before it.
Value run_numbers(Value starts, const Dim& length);

/// Convolution and pooling also take a single sample with no batch axis.
Value batched(Value x, size_t spatial_rank);
/// Without the batch axis, if the call's input has none.
Value like_input(const AtenCall& call, Value result);
/// The last sizes of the recorded result.
Shape recorded_extents(const AtenCall& call, size_t spatial_rank);
Attributes convolution_attributes(const AtenCall& call, Value weights, bool transposed, bool names_padding);
Attributes average_pool_attributes(const AtenCall& call, size_t rank);
/// Linear or cubic resizing of uint8, in the fixed-point arithmetic of PyTorch's kernel.
Value resize_bytes(const AtenCall& call, bool cubic, bool antialias);

}  // namespace aten

}  // namespace kiln
