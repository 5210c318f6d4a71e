// Grouped convolution whose groups are narrower than a vector, on the depthwise microkernel.
#include "kernels/conv/convolution.h"
#include "kernels/conv/self_packing_layer.h"

namespace kiln::kernels {
namespace {

// A task takes one vector of channels down a run of rows, so that its weights stay in L1.
class NarrowGroups : public SelfPackingLayer {
 public:
  NarrowGroups(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu)
      : SelfPackingLayer(cpu),
        shape_(shape),
        prepacked_(options.prepacked),
        vectors_(divide_up(channels(), micro_.lanes)),
        rows_(shape.batch * shape.height().output),
        // A run's pixels stay in L2 for the neighbouring vectors, which share their lines or are fetched with them.
        runs_(std::clamp<int64_t>(
            divide_up(rows_ * shape.height().stride * shape.width().input * channels(), l2_floats() / 4), 1, rows_)) {
    if (vectors_ * runs_ < 4 * int64_t{cpu.threads()}) runs_ = std::min<int64_t>(cpu.threads(), rows_);
    if (!prepacked_) packing_ = scratch_.add(NarrowGroups::packed_floats());
  }

  std::string name() const override { return "narrow_groups"; }
  std::string packing_name() const override { return "turns of " + shape_.weights_text(); }
  int64_t packed_floats() const override { return vectors_ * vector_floats(); }

  void pack_floats(const float* weights, float* packed) const override {
    const int64_t group = shape_.inputs;
    cpu_.split(vectors_, static_cast<double>(packed_floats()), [&](Range range, int) {
      std::fill(packed + range.begin * vector_floats(), packed + range.end * vector_floats(), 0.0F);
      for (int64_t channel = range.begin * micro_.lanes; channel < std::min(range.end * micro_.lanes, channels());
           ++channel) {
        float* to = packed + channel / micro_.lanes * vector_floats() + channel % micro_.lanes;
        const float* from = weights + channel / group * shape_.w_group + channel % group * shape_.w_input;
        for (int64_t turn = 0; turn < group; ++turn) {
          const float* taps = from + ((channel & (group - 1)) ^ turn) * shape_.w_output;
          for (int64_t row = 0; row < shape_.height().taps; ++row) {
            for (int64_t column = 0; column < kGroupTaps; ++column, to += micro_.lanes)
              *to = taps[row * shape_.height().w + column * shape_.width().w];
          }
        }
      }
    });
  }

  void run(const LayerCall& call) const override {
    const float* packed = prepacked_ ? call.weights.floats() : packing_.in(call.scratch);
    if (!prepacked_) pack_floats(call.weights.floats(), packing_.in(call.scratch));
    const double cycles = static_cast<double>(rows_ * shape_.width().output * packed_floats()) / micro_.lanes;
    cpu_.split(runs_ * vectors_, cycles, [&](Range range, int) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t first = i % vectors_ * micro_.lanes;
        const LayerCall own{call.x + first, {}, call.y + first, shifted(call.epilogue, first, first)};
        const Pixels<const float> taps{packed + i % vectors_ * vector_floats(), int64_t{kGroupTaps} * micro_.lanes,
                                       micro_.lanes};
        const Range rows = share(rows_, runs_, i / vectors_);
        for (int64_t index = rows.begin; index < rows.end; ++index) {
          DepthwiseRow row = depthwise_row_at(shape_, own, taps, index);
          row.channels = std::min<int64_t>(micro_.lanes, channels() - first);
          row.group = shape_.inputs;
          row.turn_stride = shape_.taps() * micro_.lanes;
          micro_.depthwise_row(row);
        }
      }
    });
  }

 private:
  int64_t channels() const { return shape_.groups * shape_.inputs; }
  int64_t vector_floats() const { return shape_.inputs * shape_.taps() * micro_.lanes; }

  ConvShape shape_;
  bool prepacked_;
  int64_t vectors_;
  int64_t rows_;
  int64_t runs_;
  Area<> packing_;
};

}  // namespace

std::unique_ptr<Layer> plan_narrow_groups(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu) {
  const ConvAxis& width = shape.width();
  const bool fits = shape.groups > 1 && shape.inputs == shape.outputs && shape.inputs > 1 &&
                    cpu.micro->lanes % shape.inputs == 0 && shape.is_planar() && shape.x_channel == 1 &&
                    shape.height().taps <= kGroupTaps && width.taps == kGroupTaps && width.dilation == 1 &&
                    width.stride <= 2;
  return fits ? std::make_unique<NarrowGroups>(shape, options, cpu) : nullptr;
}

}  // namespace kiln::kernels
