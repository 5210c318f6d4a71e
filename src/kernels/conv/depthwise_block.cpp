#include "kernels/conv/depthwise_block.h"

namespace kiln::kernels {
namespace {

// Pixels in one call of a product: enough to pay for bringing a panel of weights into L1.
constexpr int64_t kBandPixels = 96;
// With fewer pixels than this, a thread is better off reading its own share of the weights than all of them.
constexpr int64_t kMinPixelsPerPart = 192;
// Channels are dealt in pairs of vectors, since a tile one vector wide runs at half speed.
constexpr int64_t kChannelUnit = 2 * int64_t{kMaxLanes};
// The lines that this many channels expand to are mostly still in L1 when they are convolved.
constexpr int64_t kSliceChannels = 64;

bool is_pointwise(const ConvShape& shape) {
  return shape.groups == 1 && std::ranges::all_of(shape.axes, [](const ConvAxis& axis) {
           return axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && !axis.is_padded();
         });
}

// Whether the result's pixels are one stride apart throughout.
bool writes_evenly(const ConvShape& shape) { return Walk(as_contraction(shape).rows, &Axis::c).is_linear(); }

int64_t weight_words(const std::optional<BlockLayer>& shape) {
  if (!shape) return 0;
  const bool takes_bytes = shape->options.input_zero_point.has_value();
  return shape->taps() * shape->inputs * shape->outputs / (takes_bytes ? 4 : 1);
}

// Whether every row of results reads at least one line, and its lines are neighbours.
bool reads_plain_lines(const ConvAxis& height) {
  return height.dilation == 1 && height.pad >= 0 && height.pad < height.taps &&
         (height.output - 1) * height.stride - height.pad < height.input;
}

}  // namespace

struct DepthwiseBlock::Task {
  const BlockCall& call;
  /// The expansion's input, padded.
  const float* x;
  Range channels;
  int64_t row_part;
  int thread;
};

std::unique_ptr<DepthwiseBlock> DepthwiseBlock::plan(const BlockShape& shape, const CpuContext& cpu) {
  const ConvShape& depthwise = shape.depthwise;
  const ConvAxis& height = depthwise.height();
  if (!depthwise.is_depthwise() || !depthwise.is_planar() || depthwise.axes[0].input != 1 || !reads_plain_lines(height))
    return nullptr;
  // Any other window is Winograd's.
  if (shape.expansion && shape.expansion->taps() > 1 && shape.expansion->inputs > kImageChannels) return nullptr;
  if (shape.expansion && shape.expansion->options.input_zero_point &&
      (!is_pointwise(*shape.expansion) || shape.expansion->x_channel != 1))
    return nullptr;

  const int64_t threads = cpu.threads();
  const int64_t rows = depthwise.batch * height.output;
  const int64_t width = depthwise.width().output;
  // Each run of rows expands the lines that it shares with the run before it again.
  const int64_t shared_lines = shape.expansion ? std::max<int64_t>(height.taps - height.stride, 0) : 0;
  const int64_t most_parts = std::clamp<int64_t>(
      std::min(rows * width / kMinPixelsPerPart, rows * height.stride / std::max<int64_t>(3 * shared_lines, 1)), 1,
      rows);
  Division division{.row_parts = std::min(most_parts, threads), .band_rows = divide_up(kBandPixels, width)};
  if (most_parts >= 32 * threads && threads > 1) division.row_parts = 4 * threads;
  division.band_rows = std::min(division.band_rows, divide_up(rows, division.row_parts));

  const int64_t lines = (division.band_rows - 1) * height.stride + height.taps;
  const int64_t expansion_floats =
      shape.expansion ? weight_words(shape.expansion) + lines * depthwise.width().input * depthwise.groups : 0;
  const int64_t projection_floats = weight_words(shape.projection) + division.band_rows * width * depthwise.groups;
  division.projects = shape.projection && is_pointwise(*shape.projection) && writes_evenly(*shape.projection) &&
                      division.row_parts >= threads && expansion_floats + projection_floats <= l2_floats() * 2 / 3;
  if (!shape.expansion && !shape.sums && !division.projects) return nullptr;

  const int64_t units = divide_up(depthwise.groups, kChannelUnit);
  const int64_t sharing_threads = divide_up(threads, division.row_parts);
  const int64_t fitting_parts = division.projects ? 1 : divide_up(expansion_floats + 1, l2_floats() / 2);
  division.channel_parts = std::min(round_up(fitting_parts, sharing_threads), units);
  const bool leaves_threads_idle = division.row_parts * division.channel_parts * 4 < threads * 3;
  if (leaves_threads_idle) return nullptr;
  return std::unique_ptr<DepthwiseBlock>(new DepthwiseBlock(shape, division, cpu));
}

DepthwiseBlock::DepthwiseBlock(const BlockShape& shape, const Division& division, const CpuContext& cpu)
    : cpu_(cpu),
      shape_(shape.depthwise),
      division_(division),
      sums_(shape.sums),
      taps_(plan_depthwise(shape_, {.prepacked = true}, cpu)),
      pixel_stride_(
          round_up(std::min(shape_.groups,
                            divide_up(divide_up(shape_.groups, kChannelUnit), division.channel_parts) * kChannelUnit),
                   kMaxLanes)) {
  // A strip's pixels must not all fall in a few of the cache's sets.
  if (pixel_stride_ % (8 * kMaxLanes) == 0) pixel_stride_ += kMaxLanes;
  const int threads = cpu.threads();
  slice_channels_ = pixel_stride_;
  rows_ = scratch_.add<DepthwiseRow>(division.band_rows, threads);
  if (shape.expansion) {
    input_.emplace(*shape.expansion, cpu);
    expansion_.emplace(*shape.expansion, as_contraction(input_->shape()), kBandPixels, cpu);
    for (int64_t row = 0; row < std::min(shape_.height().output, rows()); ++row)
      ring_lines_ = std::max(ring_lines_, lines_of({row, std::min(row + division.band_rows, rows())}).size());
    padded_ = scratch_.add(input_->floats());
    if (expansion_->reads_in_place()) slice_channels_ = std::min(pixel_stride_, kSliceChannels);
    ring_ = scratch_.add(ring_lines_ * shape_.width().input * round_up(pixel_stride_, slice_channels_), threads);
    offsets_ = scratch_.add<int64_t>(ring_lines_ * shape_.width().input, threads);
  }
  if (division.projects) {
    const Contraction loops = as_contraction(shape.projection.value());
    projection_.emplace(shape.projection.value(), loops, kBandPixels, cpu);
    projected_stride_ = Walk(loops.rows, &Axis::c).step();
    band_ = scratch_.add(division.band_rows * shape_.width().output * pixel_stride_, threads);
  }
  rounded_ =
      scratch_.add(std::max(expansion_ ? expansion_->scratch_words(ring_lines_ * shape_.width().input) : 0,
                            projection_ ? projection_->scratch_words(division.band_rows * shape_.width().output) : 0),
                   threads);
  // A run of rows has sums for each image that it touches, at the sum of their two numbers.
  if (sums_) partial_sums_ = scratch_.add(shape_.groups, division.row_parts + shape_.batch);
}

std::string DepthwiseBlock::name() const {
  const std::optional<BlockProduct>& product = projection_ ? projection_ : expansion_;
  return (product ? product->name() : "") + "block_" + taps_->name();
}

Range DepthwiseBlock::channels_of(int64_t part) const {
  const Range units = share(divide_up(shape_.groups, kChannelUnit), division_.channel_parts, part);
  return {units.begin * kChannelUnit, std::min(units.end * kChannelUnit, shape_.groups)};
}

// The lines of the expansion, counted across the batch, that these rows read.
Range DepthwiseBlock::lines_of(Range band) const {
  const ConvAxis& height = shape_.height();
  const auto line = [&](int64_t row, int64_t tap) {
    const int64_t within = row % height.output * height.stride - height.pad + tap;
    return row / height.output * height.input + std::clamp<int64_t>(within, 0, height.input);
  };
  return {line(band.begin, 0), line(band.end - 1, height.taps)};
}

float* DepthwiseBlock::ring_of(const Task& task, Range slice) const {
  return ring_.in(task.call.scratch, task.thread) +
         (slice.begin - task.channels.begin) * ring_lines_ * shape_.width().input;
}

void DepthwiseBlock::expand(const Task& task, Range slice, Range lines, Prefetch afterwards) const {
  const LayerCall& call = task.call.expansion;
  const int64_t width = shape_.width().input;
  const BlockProduct& layer = expansion_.value();
  const bool is_last = slice.end == task.channels.end;
  if (!is_last) afterwards = layer.source_of(call.weights.values, slice.end);
  for (int64_t line = lines.begin; line < lines.end;) {
    const int64_t count = std::min(lines.end - line, ring_lines_ - line % ring_lines_);
    const Range pixels{line * width, (line + count) * width};
    PanelProduct product{.rows = pixels.size(),
                         .a = layer.a_rows().rows(task.x, pixels, offsets_.in(task.call.scratch, task.thread)),
                         .c = {ring_of(task, slice) + line % ring_lines_ * width * slice_channels_, slice_channels_},
                         .epilogue = shifted(call.epilogue, slice.begin, 0),
                         .next_b = line + count == lines.end ? afterwards : Prefetch(),
                         .c_is_near = true};
    if (is_last && layer.a_rows().is_linear() && layer.a_rows().step() == layer.depth() &&
        pixels.end < layer.a_rows().count())
      product.next_a = {task.x + pixels.end * layer.depth(), pixels.size() * layer.depth() * kFloatBytes};
    layer.multiply(call, slice, product, rounded_.in(task.call.scratch, task.thread));
    line += count;
  }
}

// As they are for channel zero, and for the task's first slice in the ring and the band.
void DepthwiseBlock::describe_rows(const Task& task, Range band) const {
  const int64_t line_floats = shape_.width().input * slice_channels_;
  const int64_t tap_stride = round_up(shape_.groups, kMaxLanes);
  const Pixels<const float> taps{task.call.depthwise.weights.floats(), shape_.width().taps * tap_stride, tap_stride};
  for (int64_t index = band.begin; index < band.end; ++index) {
    DepthwiseRow& row = rows_.in(task.call.scratch, task.thread)[index - band.begin];
    row = depthwise_row_at(shape_, task.call.depthwise, taps, index);
    if (expansion_) {
      const int64_t place = lines_of({index, index + 1}).begin % ring_lines_;
      row.x = {ring_of(task, task.channels) + place * line_floats, line_floats, slice_channels_};
      row.wrap_line = ring_lines_ - place;
      row.wrap = ring_lines_ * line_floats;
    }
    if (projection_) {
      row.y = band_.in(task.call.scratch, task.thread) + (index - band.begin) * row.y_width * pixel_stride_;
      row.y_stride = pixel_stride_;
    }
  }
}

void DepthwiseBlock::convolve(const Task& task, Range slice, Range band) const {
  const int64_t first = slice.begin;
  for (int64_t index = band.begin; index < band.end; ++index) {
    DepthwiseRow row = rows_.in(task.call.scratch, task.thread)[index - band.begin];
    row.channels = slice.size();
    row.x.first += expansion_ ? ring_of(task, slice) - ring_of(task, task.channels) : first;
    row.weights.first += first;
    row.y += first;
    row.epilogue = shifted(row.epilogue, first, first);
    cpu_.micro->depthwise_row(row);
    if (!sums_) continue;
    cpu_.micro->add_up_rows(
        {row.y, row.y_stride}, row.y_width, row.channels,
        partial_sums_.in(task.call.scratch, task.row_part + index / shape_.height().output) + first);
  }
}

void DepthwiseBlock::project(const Task& task, Range band, Prefetch afterwards) const {
  const LayerCall& call = task.call.projection;
  const BlockProduct& layer = projection_.value();
  const int64_t offset = band.begin * shape_.width().output * projected_stride_;
  layer.multiply(call, {0, layer.columns()},
                 {.rows = band.size() * shape_.width().output,
                  .a = {band_.in(task.call.scratch, task.thread), pixel_stride_},
                  .c = {call.y + offset, projected_stride_},
                  .epilogue = shifted(call.epilogue, 0, offset),
                  .next_b = afterwards},
                 rounded_.in(task.call.scratch, task.thread));
}

void DepthwiseBlock::add_up(const BlockCall& call) const {
  const int64_t image_rows = shape_.height().output;
  std::fill_n(call.sums, shape_.batch * shape_.groups, 0.0F);
  for (int64_t part = 0; part < division_.row_parts; ++part) {
    const Range own = share(rows(), division_.row_parts, part);
    for (int64_t image = own.begin / image_rows; image * image_rows < own.end; ++image) {
      cpu_.micro->add_up_rows({partial_sums_.in(call.scratch, part + image), 0}, 1, shape_.groups,
                              call.sums + image * shape_.groups);
    }
  }
}

Prefetch DepthwiseBlock::first_weights(const std::byte* expansion, int thread) const {
  if (!expansion_) return {};
  const int64_t task = cpu_.own_tasks(division_.row_parts * division_.channel_parts, thread).begin;
  return expansion_->source_of(expansion, channels_of(task % division_.channel_parts).begin);
}

void DepthwiseBlock::run(const BlockCall& call) const {
  const float* x = input_ ? input_->prepare(call.expansion.x, padded_.in(call.scratch)) : nullptr;
  cpu_.pool.run(division_.row_parts * division_.channel_parts, [&](int64_t number, int thread) {
    const Task task{call, x, channels_of(number % division_.channel_parts), number / division_.channel_parts, thread};
    const Range own = share(rows(), division_.row_parts, task.row_part);
    const int64_t image_rows = shape_.height().output;
    for (int64_t image = own.begin / image_rows; sums_ && image * image_rows < own.end; ++image) {
      std::fill_n(partial_sums_.in(call.scratch, task.row_part + image) + task.channels.begin, task.channels.size(),
                  0.0F);
    }
    const int64_t bands = divide_up(own.size(), division_.band_rows);
    const bool is_last = number + 1 == cpu_.own_tasks(division_.row_parts * division_.channel_parts, thread).end;
    int64_t expanded = 0;
    for (int64_t i = 0; i < bands; ++i) {
      const Range part = share(own.size(), bands, i);
      const Range band{own.begin + part.begin, own.begin + part.end};
      const Range lines = lines_of(band);
      const Prefetch upcoming = is_last && i + 1 == bands ? call.depthwise.upcoming_for(thread) : Prefetch();
      describe_rows(task, band);
      for (int64_t first = task.channels.begin; first < task.channels.end; first += slice_channels_) {
        const Range slice{first, std::min(first + slice_channels_, task.channels.end)};
        if (expansion_)
          expand(task, slice, {std::max(expanded, lines.begin), lines.end}, projection_ ? Prefetch() : upcoming);
        convolve(task, slice, band);
      }
      expanded = lines.end;
      if (projection_) project(task, band, upcoming);
    }
  });
  if (sums_) add_up(call);
}

}  // namespace kiln::kernels
