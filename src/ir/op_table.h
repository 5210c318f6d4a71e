// Every graph operator, once. The includer defines KILN_OP, so this file has no guard.
//
// KILN_OP(enumerator, name in files and messages, kind, traits, least operands, most operands, shape rule[, expansion])
// A comment gives (operands; attributes) where the name does not say it all. The order of the rows means nothing.
// clang-format off
KILN_OP(Input, "input", Source, Leaf, 0, 0, declared)  // (; index, dtype, shape)
KILN_OP(State, "state", Source, Leaf, 0, 0, declared)  // (; name, dtype, shape): its value as the call starts
KILN_OP(Constant, "constant", Source, Leaf, 0, 0, constant)  // (; value)
KILN_OP(Size, "size", Source, Generator, 0, 0, size)  // (; value): a Dim as a scalar
KILN_OP(Iota, "iota", Source, Generator, 0, 0, iota)  // (; size): 0, 1, 2, ...
// ([seed, call]; shape, stream): uniform in [0, 1)
KILN_OP(Random, "random", Other, Generator | MixedTypes, 1, 1, random)

KILN_OP(Neg, "neg", Pointwise, Function, 1, 1, arithmetic)
KILN_OP(Abs, "abs", Pointwise, Function, 1, 1, arithmetic)
KILN_OP(Floor, "floor", Pointwise, Function, 1, 1, floating)
KILN_OP(Round, "round", Pointwise, Function, 1, 1, floating)  // halves go to even
KILN_OP(Trunc, "trunc", Pointwise, Function, 1, 1, floating)
KILN_OP(Sqrt, "sqrt", Pointwise, Function, 1, 1, floating)
KILN_OP(Rsqrt, "rsqrt", Pointwise, Function, 1, 1, floating)
KILN_OP(Exp, "exp", Pointwise, Function, 1, 1, floating)
KILN_OP(Expm1, "expm1", Pointwise, Function, 1, 1, floating)
KILN_OP(Log, "log", Pointwise, Function, 1, 1, floating)
KILN_OP(Log1p, "log1p", Pointwise, Function, 1, 1, floating)
KILN_OP(Sin, "sin", Pointwise, Function, 1, 1, floating)
KILN_OP(Cos, "cos", Pointwise, Function, 1, 1, floating)
KILN_OP(Tan, "tan", Pointwise, Function, 1, 1, floating)
KILN_OP(Asin, "asin", Pointwise, Function, 1, 1, floating)
KILN_OP(Acos, "acos", Pointwise, Function, 1, 1, floating)
KILN_OP(Atan, "atan", Pointwise, Function, 1, 1, floating)
KILN_OP(Sinh, "sinh", Pointwise, Function, 1, 1, floating)
KILN_OP(Cosh, "cosh", Pointwise, Function, 1, 1, floating)
KILN_OP(Tanh, "tanh", Pointwise, Function, 1, 1, floating)
KILN_OP(Asinh, "asinh", Pointwise, Function, 1, 1, floating)
KILN_OP(Acosh, "acosh", Pointwise, Function, 1, 1, floating)
KILN_OP(Atanh, "atanh", Pointwise, Function, 1, 1, floating)
KILN_OP(Erf, "erf", Pointwise, Function, 1, 1, floating)
KILN_OP(Sigmoid, "sigmoid", Pointwise, Function, 1, 1, floating)
KILN_OP(Not, "not", Pointwise, Bitwise, 1, 1, bitwise)
KILN_OP(Cast, "cast", Pointwise, MixedTypes, 1, 1, cast)  // (x; dtype, implicit): see `cast`
KILN_OP(Detach, "detach", Pointwise, None, 1, 1, arithmetic)  // x, with no gradient

KILN_OP(Add, "add", Pointwise, Arithmetic, 2, 2, arithmetic)
KILN_OP(Sub, "sub", Pointwise, Arithmetic, 2, 2, arithmetic)
KILN_OP(Mul, "mul", Pointwise, Arithmetic, 2, 2, arithmetic)
KILN_OP(Div, "div", Pointwise, Arithmetic, 2, 2, arithmetic)  // integers round towards zero
KILN_OP(Rem, "rem", Pointwise, BinaryFunction, 2, 2, arithmetic)  // has the dividend's sign
KILN_OP(Pow, "pow", Pointwise, BinaryFunction, 2, 2, arithmetic)
KILN_OP(Atan2, "atan2", Pointwise, BinaryFunction, 2, 2, floating)
// keeps NaN, as every maximum and minimum does
KILN_OP(Maximum, "maximum", Pointwise, BinaryFunction, 2, 2, arithmetic)
KILN_OP(Minimum, "minimum", Pointwise, BinaryFunction, 2, 2, arithmetic)
KILN_OP(And, "and", Pointwise, Bitwise, 2, 2, bitwise)
KILN_OP(Or, "or", Pointwise, Bitwise, 2, 2, bitwise)
KILN_OP(Xor, "xor", Pointwise, Bitwise, 2, 2, bitwise)
KILN_OP(Equal, "equal", Pointwise, Comparison, 2, 2, comparison)
KILN_OP(NotEqual, "not_equal", Pointwise, Comparison, 2, 2, comparison)
KILN_OP(Less, "less", Pointwise, Comparison, 2, 2, comparison)
KILN_OP(LessEqual, "less_equal", Pointwise, Comparison, 2, 2, comparison)
KILN_OP(Where, "where", Pointwise, None, 3, 3, where)
KILN_OP(Overwrite, "overwrite", Pointwise, None, 2, 2, same_types)  // (old, new): new, with the gradient going to old

KILN_OP(Sum, "sum", Other, Reduction, 1, 1, reduction)  // (x; axes): reduced axes stay, with size one
KILN_OP(Prod, "prod", Other, Reduction, 1, 1, reduction)
KILN_OP(Max, "max", Other, Reduction, 1, 1, selecting_reduction)
KILN_OP(Min, "min", Other, Reduction, 1, 1, selecting_reduction)
KILN_OP(ArgMax, "argmax", Other, ArgReduction, 1, 1, arg_reduction)  // (x; axis): the first of equals
KILN_OP(ArgMin, "argmin", Other, ArgReduction, 1, 1, arg_reduction)
KILN_OP(CumSum, "cumsum", Other, Scan, 1, 1, scan)  // (x; axis)
KILN_OP(CumProd, "cumprod", Other, Scan, 1, 1, scan)
KILN_OP(ArgSort, "argsort", Other, None, 1, 1, arg_sort)  // (x; axis, descending): stable, NaN largest
// (x; axis): the position of the last extreme or NaN so far
KILN_OP(CumArgMax, "cum_argmax", Other, None, 1, 1, arg_sort, expansions::cum_arg_max)
KILN_OP(CumArgMin, "cum_argmin", Other, None, 1, 1, arg_sort, expansions::cum_arg_min)
KILN_OP(LogCumSumExp, "logcumsumexp", Other, None, 1, 1, softmax, expansions::log_cum_sum_exp)  // (x; axis)
// (sorted rows, values for each; right): where each value would go, before its equals or to their right
KILN_OP(SearchSorted, "search_sorted", Other, None, 2, 2, search_sorted, expansions::search_sorted)
// (1-D mask; count): its first true positions, and then zeros
KILN_OP(TruePositions, "true_positions", Other, MixedTypes, 1, 1, true_positions, expansions::true_positions)

KILN_OP(Reshape, "reshape", View, Movement, 1, 1, reshape)  // (x; shape)
KILN_OP(Permute, "permute", View, Movement, 1, 1, permute)  // (x; order)
KILN_OP(Broadcast, "broadcast", View, Movement, 1, 1, broadcast)  // (x; shape)
KILN_OP(Slice, "slice", View, Movement, 1, 1, slice)  // (x; axis, start, size, step)
KILN_OP(UpdateSlice, "update_slice", Other, Movement, 2, 2, update_slice)  // (x, values; axis, start, step)
KILN_OP(Concat, "concat", Other, Movement, 1, kAny, concat)  // (parts...; axis)
KILN_OP(Flip, "flip", Other, Movement, 1, 1, scan)  // (x; axis)
KILN_OP(Pad, "pad", Other, Movement, 2, 2, pad)  // (x, scalar; before, after)

// (indices; size, wraps, what, verbatim): refuses the call unless all are in range. `wraps` counts negatives from
// the end. `what` names an index in the error or, with `verbatim`, is the error. With `kept` it runs though unread.
KILN_OP(CheckIndex, "check_index", Other, None, 1, 1, check_index)
KILN_OP(Take, "take", Other, Indexed, 2, 2, take)  // (x, 1-D indices; axis, embedding): whole slices
KILN_OP(Put, "put", Other, Indexed, 3, 3, put)  // (x, 1-D indices, slices; axis, accumulate)
KILN_OP(Gather, "gather", Other, Indexed, 2, 2, gather)  // (x, indices; axis): one index for each element
KILN_OP(Scatter, "scatter", Other, Indexed, 3, 3, scatter)  // (x, indices, values; axis, accumulate)

// These and attention may name in `products` a number format that their operands can be rounded to. A product
// that is `exact` stays in float32 at any precision.
KILN_OP(MatMul, "matmul", Other, Contraction, 2, 2, matmul)  // matrices in the last two axes; the others broadcast
// The next three take a Window and `groups`. Data is [batch, channels, ...] and weights [out, in / groups, ...].
KILN_OP(Conv, "conv", Other, Contraction | Convolution, 2, 2, conv)  // (x, weights)
// (dy, weights; size): dx
KILN_OP(ConvTranspose, "conv_transpose", Other, Contraction | Convolution, 2, 2, conv_transpose)
// (x, dy; kernel)
KILN_OP(ConvWeightGrad, "conv_weight_grad", Other, Contraction | Convolution, 2, 2, conv_weight_grad)
// These take a Window with `kernel` and `ceil`, or else `adaptive` result sizes.
KILN_OP(MaxPool, "max_pool", Other, Pooling, 1, 1, max_pool)
KILN_OP(MaxPoolIndex, "max_pool_index", Other, Pooling, 1, 1, max_pool_index)  // flat positions within a channel
KILN_OP(MaxPoolGrad, "max_pool_grad", Other, Pooling, 2, 2, max_pool_grad)  // (x, dy)
KILN_OP(AvgPool, "avg_pool", Other, Pooling, 1, 1, avg_pool)  // (x; count_padding, divisor)
KILN_OP(AvgPoolGrad, "avg_pool_grad", Other, Pooling, 1, 1, avg_pool_grad)  // (dy; size, as avg_pool)

KILN_OP(Log2, "log2", Pointwise, Function | Direct, 1, 1, floating, expansions::log2)
KILN_OP(Log10, "log10", Pointwise, Function | Direct, 1, 1, floating, expansions::log10)
KILN_OP(SignBit, "signbit", Pointwise, Direct, 1, 1, sign_bit, expansions::sign_bit)
KILN_OP(Clamp, "clamp", Pointwise, Activation, 1, 1, clamp, expansions::clamp)  // (x; min, max): no gradient at a bound
KILN_OP(Silu, "silu", Pointwise, Activation, 1, 1, floating, expansions::silu)
KILN_OP(Gelu, "gelu", Pointwise, Activation, 1, 1, floating, expansions::gelu)
KILN_OP(GeluTanh, "gelu_tanh", Pointwise, Activation, 1, 1, floating, expansions::gelu_tanh)
KILN_OP(HardSwish, "hardswish", Pointwise, Activation, 1, 1, floating, expansions::hardswish)
// (x; axis, safe): `safe` gives zeros where a whole row is -inf
KILN_OP(Softmax, "softmax", Other, None, 1, 1, softmax, expansions::softmax)
KILN_OP(LogSoftmax, "log_softmax", Other, None, 1, 1, softmax, expansions::log_softmax)
// (x, weight, bias; epsilon): over the last axis
KILN_OP(LayerNorm, "layer_norm", Other, None, 3, 3, layer_norm, expansions::layer_norm)
// (x, weight; epsilon): over the last axis
KILN_OP(RmsNorm, "rms_norm", Other, None, 2, 2, rms_norm, expansions::rms_norm)
// (x, mean, 1 / deviation, weight, bias): the statistics are x's own, and its gradient accounts for them
KILN_OP(Normalize, "normalize", Other, None, 5, 5, normalize, expansions::normalize)
// (query, key, value, optional additive mask; scale, causal, unsafe): `unsafe` is softmax's `safe`, negated
KILN_OP(Attention, "attention", Other, None, 3, 4, attention, expansions::attention)
// (attention's operands; its attributes): the logarithm of each row's softmax divisor, or zero if all of it is masked
KILN_OP(AttentionLogSum, "attention_log_sum", Other, None, 3, 4, attention_log_sum, expansions::attention_log_sum)
// (x; mode, size, scales, align_corners): a scale of 0 stands for the ratio of the sizes. The modes are
// "nearest", "nearest-exact", "linear", "cubic", "linear-antialias" and "cubic-antialias".
KILN_OP(Resize, "resize", Other, None, 1, 1, resize, expansions::resize)

// The derivatives of silu and gelu.
KILN_OP(SiluGrad, "silu_grad", Pointwise, None, 1, 1, floating, expansions::silu_grad)
KILN_OP(GeluGrad, "gelu_grad", Pointwise, None, 1, 1, floating, expansions::gelu_grad)
// (x, weight, dy; epsilon): dx
KILN_OP(LayerNormGrad, "layer_norm_grad", Other, None, 3, 3, layer_norm_grad, expansions::layer_norm_grad)
// (attention's operands, dy; its attributes, of): the gradient of the query, key or value, for `of` 0, 1 or 2
KILN_OP(AttentionGrad, "attention_grad", Other, None, 4, 5, attention_grad, expansions::attention_grad)

// (x, indices, values; axis, reduction): as scatter, keeping the "max", "min" or "prod" of all that meet
KILN_OP(ScatterReduce, "scatter_reduce", Other, Indexed | Direct, 3, 3, scatter_reduce, expansions::scatter_reduce)
// (boxes [n, 4], the best first; threshold): whether each overlaps no better one that stays
KILN_OP(NonMaxSuppression, "non_max_suppression", Other, MixedTypes, 1, 1, non_max_suppression)

// See control.h.
// (int64 scalar; symbol): gives the symbol that value
KILN_OP(Measure, "measure", Other, Control | MixedTypes, 1, 1, measure)
// (truth, operands...; then, else, of, dtype, shape, finds): `finds` lists the axes that give new symbols values
KILN_OP(Cond, "cond", Other, Control | MixedTypes, 1, kAny, cond, expansions::cond)
// (operands...; test, body, carried, of, dtype, shape)
KILN_OP(While, "while", Other, Control | MixedTypes, 1, kAny, loop)

// See quantized.h. Constant folding leaves both alone, since that would widen the weights.
KILN_OP(Quantize, "quantize", Other, MixedTypes, 3, 3, quantize, expansions::quantize)  // (x, scale, zero point; format)
// (numbers, optional scale, optional zero point; format)
KILN_OP(Dequantize, "dequantize", Other, MixedTypes, 1, 3, dequantize, expansions::dequantize)

// (inputs..., saved..., value; backward): value. `backward` takes the saved and its gradient, and gives the inputs'.
KILN_OP(CustomGradient, "custom_gradient", Other, MixedTypes, 1, kAny, custom_gradient, expansions::custom_gradient)

// See resize.h. (x; mode, before, after): pads with x's own elements, by "reflect", "replicate" or "circular"
KILN_OP(EdgePad, "edge_pad", Other, None, 1, 1, edge_pad, expansions::edge_pad)
// (dy; the forward operator's attributes, input): `input` is its operand's shape
KILN_OP(EdgePadGrad, "edge_pad_grad", Other, None, 1, 1, edge_pad_grad, expansions::edge_pad_grad)
KILN_OP(ResizeGrad, "resize_grad", Other, None, 1, 1, resize_grad, expansions::resize_grad)
// See sampling.h. (x, points [batch, count, coordinates] in pixels; mode, padding, align_corners, derivatives): gives
// [batch, channels, count], differentiated that often along each coordinate. The padding moves taps, and not points.
KILN_OP(Sample, "sample", Other, None, 2, 2, sample, expansions::sample)
KILN_OP(SampleGrad, "sample_grad", Other, None, 2, 2, sample_grad, expansions::sample_grad)  // (dy, points; size too)
// (x; kernel, count, stride, dilation): the last axes become [kernel..., count...]
KILN_OP(Unfold, "unfold", Other, None, 1, 1, unfold, expansions::unfold)
KILN_OP(Fold, "fold", Other, None, 1, 1, fold, expansions::fold)  // (windows; size too): adds up their overlaps
// (x, sources, targets, optional weights; rows): each entry adds its weight times a row of x to a row of the result,
// unless either index is negative. Sources that are [rows, entries] have no targets. With `largest`, a row is the
// largest of its terms, or else -inf.
KILN_OP(SparseMatMul, "sparse_matmul", Other, None, 2, 4, sparse_matmul, expansions::sparse_matmul)

// See fourier.h. (real parts, optional imaginary parts; axis, size, bins, sign, real): stacks the result's parts
KILN_OP(Fourier, "fourier", Other, None, 1, 2, fourier, expansions::fourier)
// See linalg.h. (a, b; triangle): the solution, and in one more column the pivots, which have no gradient
KILN_OP(Solve, "solve", Other, None, 2, 2, solve, expansions::solve)
// (a): the lower factor, from the lower triangle; it holds NaN unless a is positive definite
KILN_OP(Cholesky, "cholesky", Other, None, 1, 1, cholesky, expansions::cholesky)
// (a; log): the last axis holds the determinant or, with `log`, its sign and the logarithm of its size
KILN_OP(Determinant, "determinant", Other, None, 1, 1, determinant, expansions::determinant)
// (rows, optional other rows; p): p is 1, 2 or infinity. With one operand, each pair of its rows once.
KILN_OP(Distances, "distances", Other, None, 1, 2, distances, expansions::distances)
// (rows, other rows, factors, distances; p): the rows' gradient. For p = 2 the factors are over the distances already.
KILN_OP(DistancesGrad, "distances_grad", Other, None, 4, 4, distances_grad, expansions::distances_grad)

// See recurrence.h. (inputs' products, first state [parts, batch, width], weights, bias; cell): the state before each
// step and after the last, as [parts, steps + 1, batch, width]
KILN_OP(Recurrence, "recurrence", Other, None, 4, 4, recurrence, expansions::recurrence)
// (inputs' products, hidden states' products, states, weights, dy; cell): each step's gradients of its gates, and in
// one more row the first state's
KILN_OP(RecurrenceGrad, "recurrence_grad", Other, None, 5, 5, recurrence_grad, expansions::recurrence_grad)

// The sum over the processes that train one model. See core/collectives.h.
KILN_OP(AllReduce, "all_reduce", Other, None, 1, 1, floating)
// clang-format on
