#include "kernels/conv/padded_input.h"

namespace kiln::kernels {

PaddedInput::PaddedInput(const ConvShape& shape, const CpuContext& cpu)
    : cpu_(cpu),
      source_(shape),
      padded_(shape),
      needed_(std::ranges::any_of(shape.axes, [](const ConvAxis& axis) { return axis.pad != 0 || axis.is_padded(); })) {
  if (!needed_) return;
  const int64_t channels = shape.groups * shape.inputs;
  if (shape.x_channel != 1) channel_planes_ = channels;
  lay_out(shape.x_channel != 1 ? 1 : channels);
}

PaddedInput::PaddedInput(const ConvShape& shape, int64_t group_words, const CpuContext& cpu)
    : cpu_(cpu), source_(shape), padded_(shape) {
  padded_.inputs = group_words;
  lay_out(shape.groups * group_words);
}

void PaddedInput::lay_out(int64_t pixel_floats) {
  int64_t floats = pixel_floats;
  for (size_t i = padded_.axes.size(); i-- > 0;) {
    ConvAxis& axis = padded_.axes[i];
    axis.input = axis.reach();
    axis.pad = 0;
    axis.x = floats;
    floats = element_count({floats, axis.input});
  }
  padded_.x_channel = channel_planes_ > 1 ? floats : 1;
  padded_.x_batch = element_count({floats, channel_planes_});
  element_count({padded_.batch, padded_.x_batch});
}

const float* PaddedInput::prepare(const float* x, float* copy) const {
  if (!needed_) return x;
  const int64_t pixel = padded_.width().x;
  const int64_t step = source_.width().x;
  fill(x, copy, 0, [&](const float* from, int64_t pixels, float* to, int) {
    cpu_.micro->copy_block(pixel == 1 ? BlockCopy{from, 0, step, 1, pixels, to, 0}
                                      : BlockCopy{from, step, 1, pixels, pixel, to, pixel});
  });
  return copy;
}

}  // namespace kiln::kernels
