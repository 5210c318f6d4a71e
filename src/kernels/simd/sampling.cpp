// Reading an image between its pixels, and the way back.
#include "kernels/simd/elementary.h"
#include "kernels/simd/table.h"
#include "kernels/simd/vector_runs.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE Vec padded(const SampleFilter& filter, Vec at, float size) {
  if (filter.padding == TapPadding::Reflection) {
    const float span = filter.aligns_corners ? (size > 1 ? size - 1 : 1) : size;
    const float edge = filter.aligns_corners ? 0 : -0.5F;
    const Vec distance = magnitude(at - edge);
    at = magnitude(distance - nearest_whole(distance / (2 * span)) * (2 * span)) + edge;
  }
  return filter.padding == TapPadding::Zeros ? at : clamp(at, Vec{}, splat(size - 1));
}

KILN_INLINE void store_tap(const SampleTaps& taps, int64_t at, Ints pixel, Vec weight, bool keeps_nan) {
  if (keeps_nan) pixel &= weight == weight;  // NOLINT(misc-redundant-expression): only a NaN differs from itself
  __builtin_memcpy(taps.pixels + at, &pixel, sizeof pixel);
  store(taps.weights + at, weight);
}

// The usual case, in one pass.
void find_bilinear_taps(const SampleFilter filter, const float* points, bool keeps_nan, const SampleTaps taps) {
  for (int64_t first = 0; first < taps.count; first += kLanes) {
    Ints offsets[2][2];
    Ints outside[2][2];
    Vec weights[2][2];
    KILN_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const Vec at = load(points + axis * kSampleBlock + first);
      const Vec base = rounded_down(at);
      const int32_t stride = axis == 0 ? 1 : filter.sizes[0];
      const Ints place = __builtin_convertvector(base >= -1 ? at_most(base, splat(0x1p24F)) : splat(-2), Ints);
      KILN_UNROLL
      for (int tap = 0; tap < 2; ++tap) {
        outside[axis][tap] = (place + tap < 0) | (place + tap >= filter.sizes[axis]);
        offsets[axis][tap] = ((place + tap) & ~outside[axis][tap]) * stride;
        weights[axis][tap] = filter.polynomials[axis][tap][1] * (at - base) + filter.polynomials[axis][tap][0];
      }
    }
    KILN_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const Vec weight = weights[0][corner % 2] * weights[1][corner / 2];
      store_tap(taps, corner * kSampleBlock + first,
                (offsets[0][corner % 2] + offsets[1][corner / 2]) | outside[0][corner % 2] | outside[1][corner / 2],
                weight, keeps_nan);
    }
  }
}

// Each coordinate multiplies the corners so far by its taps. The first tap comes last, since it overwrites them.
void find_taps(const SampleFilter& filter, const float* points, bool keeps_nan, const SampleTaps& request) {
  const SampleTaps taps = request;
  if (filter.rank == 2 && filter.taps == 2 && filter.padding == TapPadding::Zeros)
    return find_bilinear_taps(filter, points, keeps_nan, taps);
  int64_t corners = 1;
  int32_t stride = 1;
  for (int axis = 0; axis < filter.rank; ++axis) {
    const auto size = static_cast<float>(filter.sizes[axis]);
    const bool mends = keeps_nan && axis == filter.rank - 1;
    for (int tap = filter.taps; tap-- > 0;) {
      const float* powers = filter.polynomials[axis][tap];
      const Vec factors[] = {splat(powers[0]), splat(powers[1]), splat(powers[2]), splat(powers[3])};
      const int shift = tap - (filter.taps - 1) / 2;
      for (int64_t first = 0; first < taps.count; first += kLanes) {
        const Vec at = load(points + axis * kSampleBlock + first);
        const Vec base = filter.taps == 1 ? nearest_whole(at) : rounded_down(at);
        const Vec t = filter.taps == 1 ? Vec{} : at - base;
        const Vec weight = ((factors[3] * t + factors[2]) * t + factors[1]) * t + factors[0];
        const Vec place = padded(filter, base + static_cast<float>(shift), size);
        const Ints inside = (place >= 0) & (place < size);
        const Ints offset = __builtin_convertvector(inside ? place : Vec{}, Ints) * stride;
        for (int64_t corner = 0; corner < corners; ++corner) {
          const int64_t from = corner * kSampleBlock + first;
          const int64_t to = from + tap * corners * kSampleBlock;
          const Ints before = axis == 0 ? Ints{} : load_ints(taps.pixels + from);
          const Vec product = axis == 0 ? weight : weight * load(taps.weights + from);
          store_tap(taps, to, (before + offset) | ~inside | (before < 0), product, mends);
        }
      }
    }
    corners *= filter.taps;
    stride *= filter.sizes[axis];
  }
}

KILN_INLINE bool has_channel_vectors(const SampleBlock& job) {
  return job.image.column_stride == 1 && job.samples.column_stride == 1 && job.channels >= kLanes;
}

// Calls `body(pixel's channels, weight)` for each of a sample's taps that is in the image.
template <class Body>
KILN_INLINE void each_tap(const SampleBlock& job, int64_t sample, Body body) {
  for (int64_t at = sample; at < job.taps.corners * kSampleBlock; at += kSampleBlock) {
    if (job.taps.pixels[at] >= 0)
      body(job.image.first + job.taps.pixels[at] * job.image.row_stride, job.taps.weights[at]);
  }
}

void read_vectors(const SampleBlock job) {
  for (int64_t sample = 0; sample < job.taps.count; ++sample) {
    float* y = job.samples.first + sample * job.samples.row_stride;
    for_each_run_of_vectors(job.channels,
                            [&]<int kCount>(Vectors<kCount>, int64_t first, Part part) __attribute__((always_inline)) {
                              Vec sums[kCount] = {};
                              each_tap(job, sample, [&](const float* x, float weight) __attribute__((always_inline)) {
                                KILN_UNROLL
                                for (int64_t i = 0; i < kCount; ++i)
                                  sums[i] += weight * part.load(x + first + i * kLanes);
                              });
                              KILN_UNROLL
                              for (int64_t i = 0; i < kCount; ++i) part.store(y + first + i * kLanes, sums[i]);
                            });
  }
}

// A few channels share the loads of each tap's pixel and weight.
template <int kChannels>
void read_channels(const SampleBlock job, int64_t first) {
  for (int64_t sample = 0; sample < job.taps.count; ++sample) {
    float sums[kChannels] = {};
    each_tap(job, sample, [&](const float* x, float weight) __attribute__((always_inline)) {
      KILN_UNROLL
      for (int i = 0; i < kChannels; ++i) sums[i] += weight * x[(first + i) * job.image.column_stride];
    });
    KILN_UNROLL
    for (int i = 0; i < kChannels; ++i)
      job.samples.first[sample * job.samples.row_stride + (first + i) * job.samples.column_stride] = sums[i];
  }
}

template <int kChannels>
void spread_channels(const SampleBlock job, int64_t first) {
  for (int64_t sample = 0; sample < job.taps.count; ++sample) {
    float values[kChannels];
    KILN_UNROLL
    for (int i = 0; i < kChannels; ++i)
      values[i] = job.samples.first[sample * job.samples.row_stride + (first + i) * job.samples.column_stride];
    each_tap(job, sample, [&](float* x, float weight) __attribute__((always_inline)) {
      KILN_UNROLL
      for (int i = 0; i < kChannels; ++i) x[(first + i) * job.image.column_stride] += weight * values[i];
    });
  }
}

template <int kCorners>
void read_quads_of(const SampleBlock job) {
  using Quad = float __attribute__((vector_size(kQuad * sizeof(float))));
  const int64_t corners = kCorners > 0 ? kCorners : job.taps.corners;
  Quad sums[kSampleBlock];
  for (int64_t sample = 0; sample < job.taps.count; ++sample) {
    Quad sum{};
    for (int64_t corner = 0; corner < corners; ++corner) {
      Quad pixel;
      __builtin_memcpy(&pixel, job.image.first + kQuad * job.taps.pixels[corner * kSampleBlock + sample], sizeof pixel);
      sum += job.taps.weights[corner * kSampleBlock + sample] * pixel;
    }
    sums[sample] = sum;
  }
  const auto* values = reinterpret_cast<const float*>(sums);
  if (job.samples.row_stride != 1) {
    for (int64_t i = 0; i < job.taps.count; ++i) {
      for (int64_t channel = 0; channel < job.channels; ++channel)
        job.samples.first[i * job.samples.row_stride + channel] = values[i * kQuad + channel];
    }
    return;
  }
  float planes[kQuad][kSampleBlock];
  for (int64_t i = 0; i < job.taps.count; ++i) {
    KILN_UNROLL
    for (int64_t channel = 0; channel < kQuad; ++channel) planes[channel][i] = values[i * kQuad + channel];
  }
  for (int64_t channel = 0; channel < job.channels; ++channel) {
    float* to = job.samples.first + channel * job.samples.column_stride;
    for_each_part(job.taps.count, [&](int64_t i, Part part) { part.store(to + i, part.load(planes[channel] + i)); });
  }
}

void read_quads(const SampleBlock& job) { job.taps.corners == 4 ? read_quads_of<4>(job) : read_quads_of<0>(job); }

using FewChannels = void (*)(SampleBlock, int64_t first);
constexpr int kFewChannels = 4;

void by_few_channels(const SampleBlock& job, const FewChannels (&forms)[kFewChannels]) {
  for (int64_t first = 0; first < job.channels; first += kFewChannels)
    forms[smaller(job.channels - first, kFewChannels) - 1](job, first);
}

void read_samples(const SampleBlock& job) {
  if (has_channel_vectors(job)) return read_vectors(job);
  by_few_channels(job, {read_channels<1>, read_channels<2>, read_channels<3>, read_channels<4>});
}

void spread_samples(const SampleBlock& request) {
  const SampleBlock job = request;
  if (!has_channel_vectors(job))
    return by_few_channels(job, {spread_channels<1>, spread_channels<2>, spread_channels<3>, spread_channels<4>});
  for (int64_t sample = 0; sample < job.taps.count; ++sample) {
    const float* y = job.samples.first + sample * job.samples.row_stride;
    each_tap(job, sample, [&](float* x, float weight) __attribute__((always_inline)) {
      for_each_part(job.channels,
                    [&](int64_t i, Part part) { part.store(x + i, part.load(x + i) + weight * part.load(y + i)); });
    });
  }
}

constexpr SamplingKernels kKernels{find_taps, read_samples, read_quads, spread_samples};

}  // namespace

void add_sampling_kernels(Microkernels& table) { table.sampling = &kKernels; }

}  // namespace kiln::kernels::KILN_ISA
