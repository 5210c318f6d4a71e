#include "kernels/resample/sampling.h"

#include <cstring>

namespace kiln::kernels {
namespace {

Pixels<float> pixels_of(float* image, int64_t pixels, int64_t channels, bool has_channels_last) {
  return has_channels_last ? Pixels<float>{image, channels, 1} : Pixels<float>{image, 1, pixels};
}

}  // namespace

Sampling::Sampling(const SamplingShape& shape, const CpuContext& cpu) : shape_(shape), cpu_(cpu) {
  for (int axis = 0; axis < shape.filter.rank; ++axis) corners_ *= shape.filter.taps;
  has_quads_ = shape.channels > 1 && shape.channels <= kQuad && shape.points * corners_ >= 2 * shape.pixels;
  const int64_t quad_floats = (shape.pixels + 1) * kQuad;
  together_ = has_quads_ ? std::min(shape.images, divide_up(l2_floats(), quad_floats)) : shape.images;
  if (has_quads_) quads_ = scratch_.add(quad_floats, together_);
  coordinates_ = scratch_.add(shape.filter.rank * kSampleBlock, cpu.threads());
  weights_ = scratch_.add(corners_ * kSampleBlock, cpu.threads());
  pixels_ = scratch_.add<int32_t>(corners_ * kSampleBlock, cpu.threads());
}

double Sampling::cycles(int64_t images) const {
  return static_cast<double>(images * shape_.points) * static_cast<double>(corners_ * (8 + shape_.channels)) / 4;
}

SampleBlock Sampling::block_at(const Arrays& arrays, int thread, int64_t image, int64_t first, Range channels,
                               bool reads) const {
  const int rank = shape_.filter.rank;
  const int64_t count = std::min(kSampleBlock, shape_.points - first);
  float* coordinates = coordinates_.in(arrays.scratch, thread);
  cpu_.micro->copy_block(
      {arrays.points + (image * shape_.points + first) * rank, 1, rank, rank, count, coordinates, kSampleBlock, true});
  SampleBlock block{{pixels_.in(arrays.scratch, thread), weights_.in(arrays.scratch, thread), corners_, count},
                    pixels_of(arrays.images + image * shape_.pixels * shape_.channels, shape_.pixels, shape_.channels,
                              shape_.has_channels_last),
                    pixels_of(arrays.samples + image * shape_.points * shape_.channels, shape_.points, shape_.channels,
                              shape_.has_channels_last),
                    channels.size()};
  block.image.first += channels.begin * block.image.column_stride;
  block.samples.first += channels.begin * block.samples.column_stride + first * block.samples.row_stride;
  cpu_.micro->sampling->find_taps(shape_.filter, coordinates, reads, block.taps);
  return block;
}

void Sampling::make_quads(float* images, int64_t count, std::byte* scratch) const {
  constexpr int64_t kPart = 1024;
  const int64_t parts = divide_up(shape_.pixels, kPart);
  cpu_.split(count * parts, 2.0 * static_cast<double>(count * shape_.pixels), [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t first = i % parts * kPart;
      const Pixels<float> from = pixels_of(images + i / parts * shape_.pixels * shape_.channels, shape_.pixels,
                                           shape_.channels, shape_.has_channels_last);
      float* to = quads_.in(scratch, i / parts);
      if (first == 0) std::fill_n(to, kQuad, 0.0F);
      const int64_t pixels = std::min(kPart, shape_.pixels - first);
      const float* x = from.first + first * from.row_stride;
      const int64_t third = std::min<int64_t>(2, shape_.channels - 1) * from.column_stride;
      const int64_t fourth = (shape_.channels - 1) * from.column_stride;
      to += (first + 1) * kQuad;
      for (int64_t k = 0; k < pixels; ++k, x += from.row_stride, to += kQuad) {
        using Quad = float __attribute__((vector_size(kQuad * sizeof(float))));
        const Quad quad{x[0], x[from.column_stride], x[third], x[fourth]};
        std::memcpy(to, &quad, sizeof quad);
      }
    }
  });
}

void Sampling::read(float* images, const float* points, float* samples, std::byte* scratch) const {
  const int64_t blocks = divide_up(shape_.points, kSampleBlock);
  for (int64_t done = 0; done < shape_.images; done += together_) {
    const int64_t count = std::min(together_, shape_.images - done);
    if (has_quads_) make_quads(images + done * shape_.pixels * shape_.channels, count, scratch);
    cpu_.split(count * blocks, cycles(count), [&](Range range, int thread) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        SampleBlock block = block_at({images, points, samples, scratch}, thread, done + i / blocks,
                                     i % blocks * kSampleBlock, {0, shape_.channels}, true);
        if (has_quads_) block.image = {quads_.in(scratch, i / blocks) + kQuad, kQuad, 1};
        (has_quads_ ? cpu_.micro->sampling->read_quads : cpu_.micro->sampling->read_samples)(block);
      }
    });
  }
}

// Any two points may meet in one pixel, so threads share out only images and channels.
void Sampling::spread(float* images, const float* points, float* samples, std::byte* scratch) const {
  const int64_t size = shape_.images * shape_.pixels * shape_.channels;
  cpu_.split(size, static_cast<double>(size) / 8,
             [&](Range range, int) { std::fill_n(images + range.begin, range.size(), 0.0F); });
  const int64_t unit = shape_.has_channels_last ? kMaxLanes : 1;
  const int64_t units = divide_up(shape_.channels, unit);
  const int64_t parts = std::min(units, divide_up(cpu_.threads(), shape_.images));
  cpu_.split(shape_.images * parts, cycles(shape_.images), [&](Range range, int thread) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Range own = share(units, parts, i % parts);
      const Range channels{own.begin * unit, std::min(own.end * unit, shape_.channels)};
      for (int64_t first = 0; first < shape_.points; first += kSampleBlock)
        cpu_.micro->sampling->spread_samples(
            block_at({images, points, samples, scratch}, thread, i / parts, first, channels, false));
    }
  });
}

}  // namespace kiln::kernels
