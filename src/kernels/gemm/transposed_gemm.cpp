// A run of float32 panels is itself a strided matrix, which an ordinary product can read the other way round. Narrow
// panels are widened first, a chunk at a time.
#include "kernels/gemm/transposed_gemm.h"

#include "core/format.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

// Deep enough to pay for reading the sums again, and small enough to stay in cache until it is multiplied.
constexpr int64_t kChunkDepth = 768;

class TransposedGemm : public Layer {
 public:
  TransposedGemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu)
      : Layer(cpu),
        type_(options.weights),
        a_step_(shape.depth[0].a),
        stored_({.depth = {{.size = shape.columns.size, .b = 1}},
                 .columns = {.size = shape.depth[0].size, .b = shape.columns.size}},
                type_.format, layout_for(type_.format, micro_.float_kernel()), cpu),
        padded_columns_(round_up(shape.columns.size, info(type_.format).per_word())) {
    const Panels& panels = stored_.panels();
    const int64_t whole = panels.total() / panels.width();
    const int64_t count = divide_up(whole * panels.width(), kChunkDepth);
    for (int64_t i = 0; i < count; ++i) add_chunk(share(whole, count, i), shape, options);
    if (whole < panels.count()) add_chunk({whole, whole + 1}, shape, options);

    int64_t most_panels = 0;
    int64_t most_bytes = 0;
    for (const Chunk& chunk : chunks_) {
      most_panels = std::max(most_panels, chunk.panels.size());
      most_bytes = std::max(most_bytes, chunk.product->scratch_bytes());
    }
    inner_scratch_ = scratch_.add<std::byte>(most_bytes);
    if (widens()) widened_ = scratch_.add(most_panels * panels.width() * padded_columns_);
  }

  std::string name() const override {
    return message("transposed_{}{}", chunks_[0].product->name(), widens() ? message("_{}_weights", type_.format) : "");
  }
  const Packer* packer() const override { return &stored_; }

  void run(const LayerCall& call) const override {
    for (const Chunk& chunk : chunks_) {
      LayerCall part{.x = call.x + stored_.panels().first(chunk.panels.begin) * a_step_,
                     .weights = floats_of(call, chunk.panels),
                     .y = call.y,
                     .epilogue = call.epilogue,
                     .scratch = inner_scratch_.in(call.scratch)};
      if (&chunk != &chunks_.front()) {
        part.epilogue.bias = nullptr;
        part.epilogue.addend = call.y;
      }
      if (&chunk != &chunks_.back()) part.epilogue.activation = Activation::None;
      chunk.product->run(part);
    }
  }

 private:
  /// Stored panels of one width, and the product over the depths that they hold.
  struct Chunk {
    Range panels;
    std::shared_ptr<const Layer> product;
  };

  bool widens() const { return type_.format != Format::Float32 || type_.group_size > 0; }

  void add_chunk(Range range, Contraction shape, const LayerOptions& options) {
    const Panels& panels = stored_.panels();
    const int64_t depths = panels.columns(range.begin);
    const int64_t width = panels.padded(range.begin);
    if (!chunks_.empty() && chunks_.back().panels.size() == range.size() && depths == panels.width())
      return chunks_.push_back({range, chunks_.back().product});
    shape.depth = {{range.size(), depths * a_step_, width * padded_columns_}, {depths, a_step_, 1}};
    shape.columns.b = width;
    chunks_.push_back(
        {range, plan_gemm(shape, {.products = options.products, .least_parts = options.least_parts}, cpu_)});
  }

  Weights floats_of(const LayerCall& call, Range range) const {
    if (!widens()) return {call.weights.values + stored_.packed_offset(0, range.begin, 0)};
    float* to = widened_.in(call.scratch);
    const int64_t each = stored_.panels().padded(range.begin) * padded_columns_;
    cpu_.split(range.size(), static_cast<double>(range.size() * each) / 4, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        micro_.float_kernel().widen_weights(stored_.panel_of(call.weights, type_, 0, range.begin + i),
                                            stored_.rows_of({0, stored_.depth()}), to + i * each);
      }
    });
    return Weights::of(to);
  }

  WeightType type_;
  int64_t a_step_;
  PanelWeights stored_;
  /// To whole words of the stored format.
  int64_t padded_columns_;
  std::vector<Chunk> chunks_;
  Area<std::byte> inner_scratch_;
  Area<> widened_;
};

}  // namespace

std::unique_ptr<Layer> plan_transposed_gemm(const Contraction& shape, const LayerOptions& options,
                                            const CpuContext& cpu) {
  return std::make_unique<TransposedGemm>(shape, options, cpu);
}

}  // namespace kiln::kernels
