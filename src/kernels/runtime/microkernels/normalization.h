#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code of softmax and the norms.
namespace kiln::kernels {

enum class SoftmaxKind : uint8_t { Plain, Safe, Log };

/// The softmax of `x * scale + mask`. Safe gives zeros where the whole row is -inf.
struct SoftmaxRow {
  const float* x;
  float* y;
  int64_t length;
  SoftmaxKind kind;
  float scale = 1;
  const float* mask = nullptr;
};

/// The softmax of each of `columns` columns, whose numbers are `stride` apart. The result may be the same memory.
struct SoftmaxColumns {
  const float* x;
  float* y;
  int64_t length;
  int64_t columns;
  int64_t stride;
  SoftmaxKind kind;
  /// Room for `length + 3` rows, each padded to whole vectors.
  float* scratch;
};

/// Of the scores that a query has seen so far: the greatest, and the sum of their exponentials over its exponential.
struct SoftmaxState {
  float top;
  float sum;
};

/// Turns a tile of attention's scores into `exp(x * scale + mask - the row's maximum so far)` in place. Rows are padded
/// to whole vectors. Each row sees one more score than the last, from `length` up to `most`.
struct ScoreRows {
  Rows<float> scores;
  Rows<const float> mask;  // may be null
  int64_t rows;
  int64_t length;
  int64_t most;
  float scale;
  SoftmaxState* states;
  /// For each row, what its earlier tiles' results must be multiplied by.
  float* factors;
};

/// A positive scale keeps the order of scores with no mask, so their maximum is taken before it.
[[gnu::always_inline]] constexpr bool scales_after_maximum(float scale, bool masked) { return !masked && scale > 0; }

struct LayerNormRows {
  const float* x;
  const float* weight;
  const float* bias;
  float* y;
  int64_t rows;
  int64_t length;
  float epsilon;
};

struct LayerNormGradientRow {
  const float* x;
  const float* weight;
  const float* dy;
  float* dx;
  int64_t length;
  float epsilon;
};

/// Normalises dense channels together, and then gives each its own weight and bias.
struct ChannelGroup {
  const float* x;
  const float* weights;
  const float* biases;
  float* y;
  int64_t channels;
  int64_t pixels;
  float epsilon;
};

}  // namespace kiln::kernels
