// A product of integer weights whose input is rounded as it comes: first every row, and then panels times blocks of
// them.
#include "core/format.h"
#include "kernels/gemm/matrix_choice.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

class DynamicGemm : public Layer {
 public:
  DynamicGemm(const Contraction& shape, const DynamicKernel& kernel, const WeightType& type, bool is_rounded,
              const CpuContext& cpu)
      : Layer(cpu),
        kernel_(kernel),
        type_(type),
        a_rows_(shape.rows, &Axis::a),
        c_rows_(shape.rows, &Axis::c),
        weights_(shape, type.format, layout_for(type.format, micro_.float_kernel()), cpu),
        panels_(weights_.panels()),
        is_rounded_(is_rounded),
        run_(is_rounded ? shape.depth.back().size : weights_.depth()),
        segments_(weights_.depth() / run_),
        row_words_(kernel.row_words(run_) * std::ssize(segments_)) {
    if (is_rounded)
      Walk({shape.depth.begin(), shape.depth.end() - 1}, &Axis::a).list({0, std::ssize(segments_)}, segments_.data());
    // A block of rows stays in L2 while the panels pass. With few rows, memory sets the speed and long runs are best.
    constexpr int64_t kFewRows = 8;
    const double cycles = static_cast<double>((rows() + kFewRows) * panels_.total() * weights_.depth()) / kernel.rate;
    int64_t tasks = cpu.tasks_for(rows() * panels_.count(), cycles);
    if (rows() <= kFewRows) tasks = std::min<int64_t>(tasks, cpu.threads());
    row_blocks_ = divide_up(rows(), std::max<int64_t>(l2_floats() / 2 / row_words_, 2 * kFewRows));
    if (rows() > panels_.total()) row_blocks_ = round_up(row_blocks_, tasks);
    row_blocks_ = std::min(rows(), std::max(row_blocks_, tasks / panels_.count()));
    column_groups_ =
        std::min(panels_.count(), row_blocks_ >= tasks ? 1 : round_up(divide_up(tasks, row_blocks_), cpu.threads()));

    words_ = scratch_.add(is_rounded ? 0 : rows() * row_words_);
    a_offsets_ = scratch_.add<int64_t>(a_rows_.is_linear() ? 0 : rows(), cpu.threads());
    c_offsets_ = scratch_.add<int64_t>(c_rows_.is_linear() ? 0 : rows(), cpu.threads());
    kernel_scratch_ =
        scratch_.add<int32_t>(kernel.scratch_words(run_) * std::ssize(segments_) * panels_.width(), cpu.threads());
  }

  std::string name() const override { return message("dynamic_{}_gemm", type_.format); }
  const Packer* packer() const override { return &weights_; }

  Prefetch first_weights(const Weights& packed, int thread) const override {
    const Range own = cpu_.own_tasks(row_blocks_ * column_groups_, thread);
    return own.size() > 0 ? source_of(packed, panels_of(own.begin).begin) : Prefetch();
  }

  void run(const LayerCall& call) const override {
    float* words = words_.in(call.scratch);
    cpu_.split(is_rounded_ ? 0 : rows(), static_cast<double>(rows() * weights_.depth()) / 2,
               [&](Range range, int thread) {
                 kernel_.quantize({a_rows_.rows(call.x, range, a_offsets_.in(call.scratch, thread)),
                                   range.size(),
                                   weights_.depth(),
                                   {words + range.begin * row_words_, row_words_}});
               });
    cpu_.pool.run(row_blocks_ * column_groups_, [&](int64_t task, int thread) { run_task(call, task, thread); });
  }

 private:
  int64_t rows() const { return a_rows_.count(); }
  Range panels_of(int64_t task) const { return share(panels_.count(), column_groups_, task % column_groups_); }
  Prefetch source_of(const Weights& packed, int64_t panel) const {
    return weights_.packed_source(packed.values, 0, panel, {0, weights_.depth()});
  }

  void run_task(const LayerCall& call, int64_t task, int thread) const {
    const Range block = share(rows(), row_blocks_, task / column_groups_);
    const Range panels = panels_of(task);
    const Rows<float> c = c_rows_.rows(call.y, block, c_offsets_.in(call.scratch, thread));
    const int64_t tasks = row_blocks_ * column_groups_;
    const bool is_last = task + 1 == tasks || task + 1 == cpu_.own_tasks(tasks, thread).end;
    const Rows<const float> a = is_rounded_
                                    ? a_rows_.rows(call.x, block, a_offsets_.in(call.scratch, thread))
                                    : Rows<const float>{words_.in(call.scratch) + block.begin * row_words_, row_words_};
    DynamicProduct request{.product = {.rows = block.size(),
                                       .a = a,
                                       .segments = segments_.data(),
                                       .segment_count = std::ssize(segments_),
                                       .depth = run_,
                                       .c = c},
                           .scratch = kernel_scratch_.in(call.scratch, thread)};
    PanelProduct& product = request.product;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      request.panel = weights_.panel_of(call.weights, type_, 0, panel);
      product.columns = panels_.columns(panel);
      product.b = request.panel.words;
      product.b_stride = request.panel.width;
      product.c.first = c.first + panels_.first(panel);
      product.epilogue = shifted(call.epilogue, panels_.first(panel), product.c.first - call.y);
      const int64_t next = panel + 1 < panels.end ? panel + 1 : panels_of(task + 1).begin;
      product.next_b = panel + 1 == panels.end && is_last ? call.upcoming_for(thread) : source_of(call.weights, next);
      kernel_.multiply(request);
    }
  }

  const DynamicKernel& kernel_;
  WeightType type_;
  Walk a_rows_, c_rows_;
  PanelWeights weights_;
  Panels panels_;
  bool is_rounded_;
  /// The depths in a segment.
  int64_t run_;
  Sizes segments_;
  int64_t row_words_;
  int64_t row_blocks_;
  int64_t column_groups_;
  Area<> words_;
  Area<int64_t> a_offsets_, c_offsets_;
  Area<int32_t> kernel_scratch_;
};

}  // namespace

std::unique_ptr<Layer> plan_dynamic_gemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu) {
  const Walk depth(shape.depth, &Axis::a);
  if (options.has_long_rows() || Walk(shape.batch, &Axis::c).count() != 1 || !depth.is_linear() || depth.step() != 1 ||
      depth.count() == 0)
    return nullptr;
  const DynamicKernel* kernel =
      choose_dynamic_kernel(Walk(shape.rows, &Axis::a).count(), shape.columns.size, depth.count(), options, *cpu.micro);
  return kernel != nullptr ? std::make_unique<DynamicGemm>(shape, *kernel, options.weights, false, cpu) : nullptr;
}

std::unique_ptr<Layer> plan_rounded_gemm(const Contraction& shape, const DynamicKernel& kernel, const WeightType& type,
                                         const CpuContext& cpu) {
  return std::make_unique<DynamicGemm>(shape, kernel, type, true, cpu);
}

}  // namespace kiln::kernels
