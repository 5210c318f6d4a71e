// A depthwise convolution with fewer channels than a vector has lanes, such as a filter over sound or a blur over
// colours. A run of neighbouring pixels counts as one pixel with that many times the channels, and repeated weights.
#include "kernels/conv/padded_input.h"

namespace kiln::kernels {
namespace {

// A lone row is cut into rows of this many runs, for the threads to share.
constexpr int64_t kRowRuns = 128;

bool folds(const ConvShape& shape, const CpuContext& cpu) {
  const ConvAxis& width = shape.width();
  return shape.inputs == 1 && shape.outputs == 1 && shape.groups < cpu.micro->lanes && shape.x_channel == 1 &&
         width.stride == 1 && width.x == shape.groups && width.y == shape.groups && shape.batch > 0 &&
         width.output >= 2 * int64_t{cpu.micro->lanes};
}

// Holds the repeated weights, or their gradients, as [taps..., pixels in a run, channels].
class Folded : public Layer {
 protected:
  // Some of each row's results, as a convolution of its own.
  struct Piece {
    std::unique_ptr<Layer> layer;
    int64_t channels;
    int64_t offset;
  };

  template <class Plan>
  Folded(const ConvShape& shape, const CpuContext& cpu, const Plan& plan)
      : Layer(cpu), input_(shape, cpu), channels_(shape.groups), run_(channels_ * micro_.lanes), taps_(shape.taps()) {
    const int64_t width = shape.width().output;
    const bool is_lone = shape.height().output == 1 && shape.height().taps == 1;
    int64_t done = 0;
    int64_t most_scratch = 0;
    const auto add = [&](int64_t rows, int64_t runs, int64_t pixels) {
      if (rows * runs * pixels == 0) return;
      pieces_.push_back({plan(piece_of(rows, runs, pixels)), channels_ * pixels, done * channels_});
      most_scratch = std::max(most_scratch, pieces_.back().layer->scratch_bytes());
      done += rows * runs * pixels;
    };
    if (is_lone) add(width / (kRowRuns * micro_.lanes), kRowRuns, micro_.lanes);
    add(1, (width - done) / micro_.lanes, micro_.lanes);
    add(1, 1, width - done);
    copy_ = scratch_.add(input_.floats());
    repeated_ = scratch_.add((taps_ + 2) * run_);
    pieces_scratch_ = scratch_.add<std::byte>(most_scratch);
  }

 public:
  std::string name() const override { return "folded_" + pieces_[0].layer->name(); }

 protected:
  PaddedInput input_;
  int64_t channels_;
  int64_t run_;
  int64_t taps_;
  std::vector<Piece> pieces_;
  Area<> copy_, repeated_;
  Area<std::byte> pieces_scratch_;

 private:
  ConvShape piece_of(int64_t rows, int64_t runs, int64_t pixels) const {
    ConvShape shape = input_.shape();
    shape.groups *= pixels;
    shape.w_group = 1;
    const int64_t row_floats = runs * shape.groups;
    if (rows > 1) shape.axes[1] = {.input = rows, .output = rows, .x = row_floats, .y = row_floats};
    ConvAxis& width = shape.axes[2];
    width.output = runs;
    width.stride = pixels;
    width.y = shape.groups;
    width.input = width.reach();
    int64_t step = run_;
    for (size_t index = shape.axes.size(); index-- > 0; step *= shape.axes[index].taps) shape.axes[index].w = step;
    return shape;
  }
};

class FoldedDepthwise : public Folded {
 public:
  FoldedDepthwise(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu)
      : Folded(shape, cpu, [&](const ConvShape& piece) { return plan_depthwise(piece, {}, cpu); }),
        whole_(plan_depthwise(shape, {.prepacked = true}, cpu)),
        prepacked_(options.prepacked),
        packing_(scratch_.add<std::byte>(prepacked_ ? 0 : whole_->packer()->packed_bytes())) {}

  const Packer* packer() const override { return whole_->packer(); }

  void run(const LayerCall& call) const override {
    if (!prepacked_) packer()->pack(call.weights.values, packing_.in(call.scratch));
    const auto* taps = reinterpret_cast<const float*>(prepacked_ ? call.weights.values : packing_.in(call.scratch));
    float* weights = repeated_.in(call.scratch);
    const auto repeat = [&](const float* from, int64_t row) -> const float* {
      if (from == nullptr) return nullptr;
      micro_.copy_block({from, 0, 1, micro_.lanes, channels_, weights + row * run_, channels_});
      return weights + row * run_;
    };
    for (int64_t tap = 0; tap < taps_; ++tap) repeat(taps + tap * kMaxLanes, tap);
    Epilogue epilogue = call.epilogue;
    epilogue.bias = repeat(epilogue.bias, taps_);
    epilogue.scales = repeat(epilogue.scales, taps_ + 1);
    const float* x = input_.prepare(call.x, copy_.in(call.scratch));
    for (const Piece& piece : pieces_) {
      piece.layer->run({x + piece.offset, Weights::of(weights), call.y + piece.offset,
                        shifted(epilogue, 0, piece.offset), pieces_scratch_.in(call.scratch)});
    }
  }

 private:
  /// Only for its packing.
  std::unique_ptr<Layer> whole_;
  bool prepacked_;
  Area<std::byte> packing_;
};

class FoldedWeightGradient : public Folded {
 public:
  FoldedWeightGradient(const ConvShape& shape, const CpuContext& cpu)
      : Folded(shape, cpu, [&](const ConvShape& piece) { return plan_depthwise_weight_gradient(piece, cpu); }),
        totals_(scratch_.add(taps_ * channels_)) {}

  void run(const LayerCall& call) const override {
    const float* x = input_.prepare(call.x, copy_.in(call.scratch));
    float* sums = repeated_.in(call.scratch);
    float* totals = totals_.in(call.scratch);
    std::fill_n(totals, taps_ * channels_, 0.0F);
    for (const Piece& piece : pieces_) {
      piece.layer->run({x + piece.offset,
                        Weights::of(call.weights.floats() + piece.offset),
                        sums,
                        {},
                        pieces_scratch_.in(call.scratch)});
      for (int64_t tap = 0; tap < taps_; ++tap)
        micro_.add_up_rows({sums + tap * piece.channels, channels_}, piece.channels / channels_, channels_,
                           totals + tap * channels_);
    }
    for (int64_t offset = 0; offset < taps_ * channels_; offset += channels_)
      micro_.finish_scaled_row(totals + offset, 1, call.y + offset, channels_, shifted(call.epilogue, 0, offset));
  }

 private:
  Area<> totals_;
};

}  // namespace

std::unique_ptr<Layer> plan_folded_depthwise(const ConvShape& shape, const LayerOptions& options,
                                             const CpuContext& cpu) {
  return folds(shape, cpu) && !options.input_zero_point ? std::make_unique<FoldedDepthwise>(shape, options, cpu)
                                                        : nullptr;
}

std::unique_ptr<Layer> plan_folded_weight_gradient(const ConvShape& shape, const CpuContext& cpu) {
  return folds(shape, cpu) ? std::make_unique<FoldedWeightGradient>(shape, cpu) : nullptr;
}

}  // namespace kiln::kernels
