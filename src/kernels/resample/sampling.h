#pragma once

#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// The images and the samples are dense, with the channels either last or before the pixels. Points are dense.
struct SamplingShape {
  SampleFilter filter;
  int64_t images;
  int64_t channels;
  int64_t pixels;
  int64_t points;
  bool has_channels_last;
};

/// Reads images between their pixels, as `grid_sample` does.
class Sampling {
 public:
  Sampling(const SamplingShape& shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void read(float* images, const float* points, float* samples, std::byte* scratch) const;
  /// The images' gradient from the samples'.
  void spread(float* images, const float* points, float* samples, std::byte* scratch) const;

 private:
  struct Arrays {
    float* images;
    const float* points;
    float* samples;
    std::byte* scratch;
  };

  SampleBlock block_at(const Arrays& arrays, int thread, int64_t image, int64_t first, Range channels,
                       bool reads) const;
  void make_quads(float* images, int64_t count, std::byte* scratch) const;
  double cycles(int64_t images) const;

  SamplingShape shape_;
  CpuContext cpu_;
  int64_t corners_ = 1;
  /// Whether a few channels are first interleaved, so that a tap is one load.
  bool has_quads_;
  /// How many images are interleaved and then read, while they are still in cache.
  int64_t together_;
  ScratchPlan scratch_;
  Area<> quads_;
  Area<> coordinates_;
  Area<> weights_;
  Area<int32_t> pixels_;
};

}  // namespace kiln::kernels
