// Toom-Cook transforms at zero, infinity and pairs of opposite points, which share their even and odd sums.
#include "kernels/simd/functions.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// With six points, these two pairs give half the rounding error of the usual 1 and 2.
constexpr float kNear = 0.75F;
constexpr float kFar = 1.5F;

constexpr float power_of_pair(int points, int pair, int exponent) {
  const float base = points == 6 ? (pair == 0 ? kNear : kFar) : (pair == 0 ? 1 : (pair == 1 ? 2 : 0.5F));
  float power = 1;
  for (int i = 0; i < exponent; ++i) power *= base;
  return power;
}

// The Lagrange denominators, which are left with the weights so that the input's transform has short constants.
constexpr float denominator(int points, int point) {
  constexpr float kFour[] = {1, 0.5F, 0.5F, 1};
  constexpr float kSix[] = {64.0F / 81, -128.0F / 243, -128.0F / 243, 32.0F / 243, 32.0F / 243, 1};
  constexpr float kEight[] = {1, -2.0F / 9, -2.0F / 9, 1.0F / 90, 1.0F / 90, 32.0F / 45, 32.0F / 45, 1};
  return points == 4 ? kFour[point] : (points == 6 ? kSix[point] : kEight[point]);
}

template <int kPoints>
struct InputTransform {
  static constexpr int kFrom = kPoints;
  static constexpr int kTo = kPoints;

  KILN_INLINE static void apply(const Vec (&d)[kFrom], Vec (&t)[kTo]) {
    const auto pair = [&](int at, Vec even, Vec odd) __attribute__((always_inline)) {
      t[at] = even + odd;
      t[at + 1] = even - odd;
    };
    if constexpr (kPoints == 4) {
      t[0] = d[0] - d[2];
      pair(1, d[2], d[1]);
      t[3] = d[3] - d[1];
    } else if constexpr (kPoints == 6) {
      constexpr float kA = kNear * kNear;
      constexpr float kB = kFar * kFar;
      t[0] = kA * kB * d[0] + (d[4] - (kA + kB) * d[2]);
      pair(1, d[4] - kB * d[2], kNear * (d[3] - kB * d[1]));
      pair(3, d[4] - kA * d[2], kFar * (d[3] - kA * d[1]));
      t[5] = kA * kB * d[1] + (d[5] - (kA + kB) * d[3]);
    } else {
      t[0] = d[0] - d[6] + 5.25F * (d[4] - d[2]);
      pair(1, d[2] + d[6] - 4.25F * d[4], d[1] + d[5] - 4.25F * d[3]);
      pair(3, d[6] + 0.25F * d[2] - 1.25F * d[4], 2 * (d[5] + 0.25F * d[1] - 1.25F * d[3]));
      pair(5, d[6] + 4 * d[2] - 5 * d[4], 0.5F * (d[5] + 4 * d[1] - 5 * d[3]));
      t[7] = d[7] - d[1] + 5.25F * (d[3] - d[5]);
    }
  }
};

// A polynomial's coefficients to its values at the points.
template <int kPoints, int kTerms, bool kDivides>
struct Evaluation {
  static constexpr int kFrom = kTerms;
  static constexpr int kTo = kPoints;

  KILN_INLINE static void apply(const Vec (&terms)[kFrom], Vec (&values)[kTo]) {
    values[0] = terms[0] * (kDivides ? denominator(kPoints, 0) : 1);
    values[kPoints - 1] = terms[kTerms - 1];
    KILN_UNROLL
    for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
      const float scale = kDivides ? denominator(kPoints, 2 * pair + 1) : 1;
      Vec sums[2] = {terms[0] * scale, terms[1] * (scale * power_of_pair(kPoints, pair, 1))};
      KILN_UNROLL
      for (int i = 2; i < kTerms; ++i) sums[i % 2] += terms[i] * (scale * power_of_pair(kPoints, pair, i));
      values[2 * pair + 1] = sums[0] + sums[1];
      values[2 * pair + 2] = sums[0] - sums[1];
    }
  }
};

// The transpose of Evaluation.
template <int kPoints, int kTerms, bool kDivides>
struct Collection {
  static constexpr int kFrom = kPoints;
  static constexpr int kTo = kTerms;

  KILN_INLINE static void apply(const Vec (&values)[kFrom], Vec (&terms)[kTo]) {
    KILN_UNROLL
    for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
      const float scale = kDivides ? denominator(kPoints, 2 * pair + 1) : 1;
      const Vec sums[2] = {values[2 * pair + 1] + values[2 * pair + 2], values[2 * pair + 1] - values[2 * pair + 2]};
      KILN_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const Vec share = sums[i % 2] * (scale * power_of_pair(kPoints, pair, i));
        terms[i] = pair == 0 ? share : terms[i] + share;
      }
    }
    terms[0] += values[0] * (kDivides ? denominator(kPoints, 0) : 1);
    terms[kTerms - 1] += values[kPoints - 1];
  }
};

// F(4, 3) at 0, 1, -1, 2, -2 and infinity, in whole numbers. The denominators move from the weights to the results,
// which come out 576 times too large, modulo 2^32. Nine has an inverse there, so only six bits are lost.
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

template <class Numbers, class Transform>
struct OnWords {
  static constexpr int kFrom = Transform::kFrom;
  static constexpr int kTo = Transform::kTo;

  KILN_INLINE static void apply(const Vec (&words)[kFrom], Vec (&results)[kTo]) {
    Numbers from[kFrom];
    Numbers to[kTo];
    KILN_UNROLL
    for (int i = 0; i < kFrom; ++i) from[i] = __builtin_bit_cast(Numbers, words[i]);
    Transform::apply(from, to);
    KILN_UNROLL
    for (int i = 0; i < kTo; ++i) results[i] = __builtin_bit_cast(Vec, to[i]);
  }
};

struct IntegerInput {
  static constexpr int kFrom = 6;
  static constexpr int kTo = 6;

  KILN_INLINE static void apply(const Shorts (&d)[kFrom], Shorts (&t)[kTo]) {
    const Shorts near_even = d[4] - 4 * d[2];
    const Shorts near_odd = d[3] - 4 * d[1];
    const Shorts far_even = d[4] - d[2];
    const Shorts far_odd = d[3] - d[1];
    t[0] = 4 * (d[0] - d[2]) + far_even;
    t[1] = near_even + near_odd;
    t[2] = near_even - near_odd;
    t[3] = far_even + 2 * far_odd;
    t[4] = far_even - 2 * far_odd;
    t[5] = d[5] - d[3] - 4 * far_odd;
  }
};

struct IntegerWeights {
  static constexpr int kFrom = 3;
  static constexpr int kTo = 6;

  KILN_INLINE static void apply(const Shorts (&g)[kFrom], Shorts (&u)[kTo]) {
    u[0] = g[0];
    u[1] = g[0] + g[2] + g[1];
    u[2] = g[0] + g[2] - g[1];
    u[3] = g[0] + 4 * g[2] + 2 * g[1];
    u[4] = g[0] + 4 * g[2] - 2 * g[1];
    u[5] = g[2];
  }
};

struct IntegerOutput {
  static constexpr int kFrom = 6;
  static constexpr int kTo = 4;

  KILN_INLINE static void apply(const Unsigned (&m)[kFrom], Unsigned (&y)[kTo]) {
    const Unsigned near_even = 4 * (m[1] + m[2]);
    const Unsigned near_odd = 4 * (m[1] - m[2]);
    const Unsigned far_even = m[3] + m[4];
    const Unsigned far_odd = m[3] - m[4];
    y[0] = 6 * m[0] + far_even - near_even;
    y[1] = 2 * far_odd - near_odd;
    y[2] = 4 * far_even - near_even;
    y[3] = 8 * (far_odd + 3 * m[5]) - near_odd;
  }
};

struct IntegerResults : OnWords<Unsigned, IntegerOutput> {
  KILN_INLINE static Vec to_floats(Vec words) {
    constexpr uint32_t kInverseOfNine = 0x38e38e39;
    return __builtin_convertvector(__builtin_bit_cast(Ints, __builtin_bit_cast(Unsigned, words) * kInverseOfNine) >> 6,
                                   Vec);
  }
};

// Applies a transform down the columns and then along the rows, one vector of channels at a time.
template <class Transform, class ReadColumn, class WriteRow>
KILN_INLINE void transform_square(ReadColumn read, WriteRow write) {
  Vec halfway[Transform::kTo][Transform::kFrom];
  KILN_UNROLL
  for (int column = 0; column < Transform::kFrom; ++column) {
    Vec from[Transform::kFrom];
    Vec to[Transform::kTo];
    read(column, from);
    Transform::apply(from, to);
    KILN_UNROLL
    for (int row = 0; row < Transform::kTo; ++row) halfway[row][column] = to[row];
  }
  KILN_UNROLL
  for (int row = 0; row < Transform::kTo; ++row) {
    Vec to[Transform::kTo];
    Transform::apply(halfway[row], to);
    write(row, to);
  }
}

// Bit i is set when position i lies in the range.
KILN_INLINE uint32_t members(Range range) { return (1U << range.end) - (1U << range.begin); }

// The points' side is padded to whole vectors.
template <class Transform>
[[gnu::flatten]] void from_image(const TileTransform& request) {
  const Pixels<const float> from = request.from;
  const Pixels<float> to = request.to;
  const uint32_t rows = members(request.rows);
  const uint32_t columns = members(request.columns);
  const int64_t corner = -request.rows.begin * from.row_stride - request.columns.begin * from.column_stride;
  for_each_part(request.channels, [&](int64_t channel, Part part) {
    int64_t top = corner + channel;
    float* left = to.first + channel;
    transform_square<Transform>(
        [&](int column, auto& values) {
          const uint32_t present = opaque((columns >> column & 1) != 0 ? rows : 0);
          each_step(values, top, from.row_stride, [&](Vec& value, int row, int64_t at) {
            value = __builtin_expect(present >> row & 1, 1) ? part.load(from.first + at) : Vec{};
          });
          top = opaque(top + from.column_stride);
        },
        [&](int, auto& values) {
          each_step(values, left, to.column_stride, [](Vec value, int, float* at) { store(at, value); });
          left = opaque(left + to.row_stride);
        });
  });
}

template <class Transform>
[[gnu::flatten]] void to_image(const TileTransform& request) {
  const TileTransform tile = request;
  for_each_part(tile.channels, [&](int64_t channel, Part part) {
    const Finish finish(tile.epilogue, channel, part);
    const float* top = tile.from.first + channel;
    transform_square<Transform>(
        [&](int, auto& values) {
          each_step(values, top, tile.from.row_stride, [](Vec& value, int, const float* at) { value = load(at); });
          top = opaque(top + tile.from.column_stride);
        },
        [&](int row, auto& values) {
          if (row >= tile.rows.end) return;
          if constexpr (requires { Transform::to_floats; }) {
            KILN_UNROLL
            for (Vec& value : values) value = Transform::to_floats(value);
          }
          finish.store(values, tile.columns.end, tile.to.first, channel + row * tile.to.row_stride,
                       tile.to.column_stride);
        });
  });
  for (int64_t row = 0; row < tile.rows.end && runs_after_store(tile.epilogue.activation); ++row) {
    activate(tile.epilogue.activation, {tile.to.first + row * tile.to.row_stride, tile.to.column_stride},
             tile.columns.end, tile.channels);
  }
}

template <int kOutputs, int kTaps>
WinogradKernels variant() {
  constexpr int kPoints = kOutputs + kTaps - 1;
  return {kOutputs,
          kTaps,
          kPoints,
          from_image<InputTransform<kPoints>>,
          from_image<Evaluation<kPoints, kTaps, true>>,
          to_image<Collection<kPoints, kOutputs, false>>,
          from_image<Evaluation<kPoints, kOutputs, false>>,
          to_image<Collection<kPoints, kTaps, true>>};
}

}  // namespace

void add_winograd_kernels(Microkernels& table) {
  table.winograd[0] = variant<2, 3>();
  table.winograd[1] = variant<4, 3>();
  table.winograd[2] = variant<6, 3>();
  table.winograd[3] = variant<4, 5>();
  if (kLanes == 4) return;  // no set this narrow has the products for it
  table.integer_winograd = {4,
                            3,
                            6,
                            from_image<OnWords<Shorts, IntegerInput>>,
                            from_image<OnWords<Shorts, IntegerWeights>>,
                            to_image<IntegerResults>};
}

}  // namespace kiln::kernels::KILN_ISA
