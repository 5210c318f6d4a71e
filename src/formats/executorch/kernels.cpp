#include "formats/executorch/kernels.h"

#include <map>
#include <sstream>

namespace kiln::pte {
namespace {

struct Family {
  std::string_view parameters;
  /// Each is "name.overload", then ">overload" if the operator that it computes is not the default one.
  std::string_view kernels;
  size_t outs = 1;
};

constexpr Family kAten[] = {
    {"self",
     "abs.out acos.out acosh.out alias_copy.out any.all_out asin.out asinh.out atan.out atanh.out bitwise_not.out "
     "ceil.out cos.out cosh.out detach_copy.out erf.out exp.out expm1.out floor.out isinf.out isnan.out "
     "lift_fresh_copy.out log.out log10.out log1p.out log2.out logical_not.out max.unary_out min.unary_out neg.out "
     "reciprocal.out relu.out round.out rsqrt.out sigmoid.out sign.out sin.out sinh.out sqrt.out t_copy.out tan.out "
     "tanh.out trunc.out nonzero.out"},
    {"self other",
     "atan2.out div.out>Tensor div.Scalar_out>Scalar floor_divide.out logical_and.out logical_or.out logical_xor.out "
     "maximum.out minimum.out mul.out>Tensor mul.Scalar_out>Scalar"},
    {"self other",
     "bitwise_and.* bitwise_or.* bitwise_xor.* eq.* ne.* ge.* gt.* le.* lt.* fmod.* remainder.* "
     "bitwise_left_shift.Tensor_out>Tensor bitwise_left_shift.Tensor_Scalar_out>Tensor_Scalar "
     "bitwise_right_shift.Tensor_out>Tensor bitwise_right_shift.Tensor_Scalar_out>Tensor_Scalar"},
    {"self other alpha",
     "add.out>Tensor add.Scalar_out>Scalar sub.out>Tensor sub.Scalar_out>Scalar rsub.Scalar_out>Scalar"},
    {"self other rounding_mode", "div.out_mode>Tensor_mode div.Scalar_mode_out>Scalar_mode"},
    {"self exponent", "pow.Scalar_out>Scalar pow.Tensor_Scalar_out>Tensor_Scalar pow.Tensor_Tensor_out>Tensor_Tensor"},
    {"self min max", "clamp.out clamp.Tensor_out>Tensor"},
    {"self min_val max_val", "hardtanh.out"},
    {"self alpha scale input_scale", "elu.out"},
    {"self approximate", "gelu.out"},
    {"self negative_slope", "leaky_relu.out"},
    {"self eps", "logit.out"},
    {"condition self other", "where.self_out>self"},
    {"self mask value", "masked_fill.Scalar_out>Scalar"},
    {"self mask source", "masked_scatter.out"},
    {"self mask", "masked_select.out"},

    {"self dim keepdim", "amax.out amin.out any.out>dim any.dims_out>dims argmax.out argmin.out"},
    {"self dim keepdim", "max.dim_max>dim min.dim_min>dim", 2},
    {"self dim keepdim dtype", "mean.out>dim prod.int_out>dim_int sum.IntList_out>dim_IntList"},
    {"self dtype", "mean.dtype_out prod.out"},
    {"self dim dtype", "cumsum.out"},
    {"self dim", "cummin.out", 2},
    {"self dim correction keepdim", "var.correction_out>correction"},
    {"self dim correction keepdim", "var_mean.correction_out>correction", 2},
    {"self dim unbiased keepdim", "var.out>dim"},
    {"self dim half_to_float", "_softmax.out _log_softmax.out"},
    {"self k dim largest sorted", "topk.values", 2},
    {"self boundaries out_int32 right", "bucketize.*"},

    {"size", "zeros.out ones.out rand.out randn.out"},
    {"size memory_format", "empty.out>memory_format"},
    {"size fill_value", "full.out"},
    {"self fill_value memory_format", "full_like.out"},
    {"self value", "fill.*"},
    {"s", "scalar_tensor.out"},
    {"end", "arange.out"},
    {"start end step", "arange.start_out>start_step"},
    {"self non_blocking memory_format", "_to_copy.out"},
    {"self memory_format", "clone.out"},
    {"self src non_blocking", "copy.out"},
    {"self src non_blocking", "copy_", 0},

    {"self size", "view_copy.out"},
    {"self size implicit", "expand_copy.out"},
    {"self size stride storage_offset", "as_strided_copy.out"},
    {"self dims", "permute_copy.out flip.out"},
    {"self dim0 dim1", "transpose_copy.int_out>int"},
    {"self dim",
     "glu.out squeeze_copy.dim_out>dim squeeze_copy.dims_out>dims unsqueeze_copy.out unbind_copy.int_out>int"},
    {"self dim index", "index_select.out select_copy.int_out>int"},
    {"self dim start end step", "slice_copy.Tensor_out>Tensor"},
    {"self dim start length", "narrow_copy.out"},
    {"self split_size dim", "split_copy.Tensor_out>Tensor"},
    {"self split_sizes dim", "split_with_sizes_copy.out"},
    {"self offset dim1 dim2", "diagonal_copy.out"},
    {"self dimension size step", "unfold_copy.out"},
    {"self src dim index", "select_scatter.out"},
    {"self src dim start end step", "slice_scatter.out"},
    {"tensors dim", "cat.out stack.out"},
    {"self repeats", "repeat.out"},
    {"repeats output_size", "repeat_interleave.Tensor_out>Tensor"},
    {"self shifts dims", "roll.out"},
    {"self diagonal", "tril.out"},
    {"self pad value", "constant_pad_nd.out"},
    {"self padding",
     "reflection_pad1d.out reflection_pad2d.out reflection_pad3d.out replication_pad1d.out replication_pad2d.out "
     "replication_pad3d.out"},
    {"self upscale_factor", "pixel_shuffle.out"},
    {"self downscale_factor", "pixel_unshuffle.out"},

    {"self indices", "index.Tensor_out>Tensor"},
    {"self indices values accumulate", "index_put.out"},
    {"self indices values accumulate", "index_put_", 0},
    {"self dim index sparse_grad", "gather.out"},
    {"self dim index src", "scatter.src_out>src scatter_add.out"},
    {"self dim index value", "scatter.value_out>value"},
    {"weight indices padding_idx scale_grad_by_freq sparse", "embedding.out"},

    {"self mat2", "mm.out bmm.out"},
    {"self mat1 mat2 beta alpha", "addmm.out"},
    {"input weight bias", "linear.out"},
    {"x1 x2 p compute_mode", "_cdist_forward.out"},
    {"self p", "_pdist_forward.out"},
    {"input weight bias stride padding dilation transposed output_padding groups", "convolution.out"},
    {"grad_output input weight bias_sizes stride padding dilation transposed output_padding groups output_mask",
     "convolution_backward.out", 3},
    {"self kernel_size stride padding ceil_mode count_include_pad divisor_override", "avg_pool2d.out"},
    {"self output_size", "_adaptive_avg_pool2d.out"},
    {"self kernel_size stride padding dilation ceil_mode", "max_pool2d_with_indices.out", 2},
    {"grad_output self kernel_size stride padding dilation ceil_mode indices",
     "max_pool2d_with_indices_backward.grad_input"},
    {"input output_size align_corners scale_factors", "upsample_bilinear2d.vec_out>vec"},
    {"input output_size scale_factors", "upsample_nearest2d.vec_out>vec"},
    {"self output_size align_corners scales_h scales_w", "_upsample_bilinear2d_aa.out _upsample_bicubic2d_aa.out"},
    {"input grid interpolation_mode padding_mode align_corners", "grid_sampler_2d.out"},
    {"input p train", "native_dropout.out", 2},
    {"input normalized_shape weight bias eps", "native_layer_norm.out", 3},
    {"input weight bias N C HxW group eps", "native_group_norm.out", 3},
    {"input weight bias training momentum eps", "_native_batch_norm_legit.no_stats_out>no_stats", 3},
    {"input weight bias running_mean running_var training momentum eps", "_native_batch_norm_legit.out", 3},
    {"input weight bias running_mean running_var momentum eps", "_native_batch_norm_legit_no_training.out", 3},

    {"self", "_local_scalar_dense sym_numel", 0},
    {"self dim", "sym_size.int>int", 0},
};

constexpr Family kAxisOrder[] = {
    {"self non_blocking dim_order", "_clone_dim_order.out _to_dim_order_copy.out"},
    {"size dim_order", "_empty_dim_order.out"},
};

constexpr Family kQuantized[] = {
    {"input scale zero_point quant_min quant_max dtype",
     "quantize_per_tensor.out quantize_per_tensor.Tensor_out>tensor"},
    {"input scale zero_point quant_min quant_max dtype out_dtype",
     "dequantize_per_tensor.out dequantize_per_tensor.Tensor_out>tensor"},
    {"input scales zero_points axis quant_min quant_max dtype", "quantize_per_channel.out"},
    {"input scales zero_points axis quant_min quant_max dtype out_dtype", "dequantize_per_channel.out"},
    {"input scales zero_points quant_min quant_max dtype", "quantize_per_token.out"},
    {"input scales zero_points quant_min quant_max dtype output_dtype", "dequantize_per_token.out"},
    {"input quant_min quant_max eps dtype", "choose_qparams.Tensor_out>tensor", 2},
    {"input dtype", "choose_qparams_per_token_asymmetric.out", 2},
    {"a a_scale a_zero_point a_quant_min a_quant_max b b_scale b_zero_point b_quant_min b_quant_max out_scale "
     "out_zero_point out_quant_min out_quant_max",
     "add.out"},
    {"weight weight_scales weight_zero_points weight_quant_min weight_quant_max indices",
     "embedding_byte.out embedding_4bit.out embedding_2bit.out"},
    {"weight weight_scales weight_zero_points weight_quant_min weight_quant_max indices dtype",
     "embedding_byte.dtype_out>dtype embedding_4bit.dtype_out>dtype embedding_2bit.dtype_out>dtype"},
    {"input weight weight_scales weight_zero_points", "mixed_mm.out"},
    {"input weight weight_scales weight_zero_points dtype", "mixed_linear.out"},
};

constexpr Family kPrimitives[] = {
    {"a", "neg.Scalar ceil.Scalar round.Scalar trunc.Scalar sym_float.Scalar sym_int.Scalar sym_not.Scalar", 0},
    {"a b",
     "add.Scalar sub.Scalar mul.Scalar truediv.Scalar floordiv.Scalar floordiv.int>int mod.Scalar mod.int>int "
     "sym_max.Scalar sym_min.Scalar eq.Scalar gt.Scalar lt.Scalar ge.Scalar le.Scalar",
     0},
    {"self size", "et_view.default", 0},
};

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

using Table = std::map<std::string, Kernel, std::less<>>;

// "name.*" stands for the two kernels that take a tensor and a number.
void add(Table& table, const std::string& space, const Family& family) {
  for (const std::string& word : words_of(family.kernels)) {
    const std::string name = word.substr(0, word.find('.'));
    const auto add_one = [&](const std::string& kernel, const std::string& overload) {
      table[space + "::" + kernel] = {space + "." + name + "." + overload, words_of(family.parameters), family.outs};
    };
    if (word.ends_with('*')) {
      for (const char* kind : {"Tensor", "Scalar"}) add_one(name + "." + kind + "_out", kind);
    } else {
      const size_t arrow = word.find('>');
      add_one(word.substr(0, arrow), arrow == std::string::npos ? "default" : word.substr(arrow + 1));
    }
  }
}

const Table& table() {
  static const Table kernels = [] {
    Table all;
    for (const Family& family : kAten) add(all, "aten", family);
    for (const Family& family : kAxisOrder) add(all, "dim_order_ops", family);
    for (const Family& family : kQuantized) add(all, "quantized_decomposed", family);
    for (const Family& family : kPrimitives) add(all, "executorch_prim", family);
    return all;
  }();
  return kernels;
}

}  // namespace

std::optional<Kernel> kernel_named(std::string_view name) {
  const auto found = table().find(name);
  return found == table().end() ? std::nullopt : std::optional(found->second);
}

}  // namespace kiln::pte
