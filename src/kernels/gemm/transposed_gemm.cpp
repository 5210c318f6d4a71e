// Products that read a linear layer's panels the other way round, a chunk of the depth at a time.
#include "kernels/gemm/transposed_gemm.h"

#include <array>

#include "core/format.h"
#include "kernels/gemm/matrix_choice.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

// Deep enough to pay for reading the sums again, and small enough to stay in cache until it is multiplied.
constexpr int64_t kChunkDepth = 768;

PanelWeights stored_panels(const Contraction& shape, Format format, const CpuContext& cpu) {
  return {{.depth = {{.size = shape.columns.size, .b = 1}},
           .columns = {.size = shape.depth[0].size, .b = shape.columns.size}},
          format,
          layout_for(format, cpu.micro->float_kernel()),
          cpu};
}

bool needs_widening(const WeightType& type) { return type.format != Format::Float32 || type.group_size > 0; }

std::string transposed_name(const std::string& product, const WeightType& type) {
  return message("transposed_{}{}", product, needs_widening(type) ? message("_{}_weights", type.format) : "");
}

// For the float kernel. A task transposes each of its panels just before the first rows need it, so the weights come
// from memory under the arithmetic, and it keeps them for the other rows. Runs of rows that are all zero, as the
// gradients of padding are, get only the epilogue.
class StreamedTransposedGemm : public Layer {
 public:
  StreamedTransposedGemm(const Contraction& shape, const WeightType& type, const CpuContext& cpu)
      : Layer(cpu),
        type_(type),
        a_rows_(shape.rows, &Axis::a),
        c_rows_(shape.rows, &Axis::c),
        stored_(stored_panels(shape, type.format, cpu)),
        panels_(shape.columns.size, micro_.float_kernel()),
        chunks_(divide_up(depths().total(), kChunkDepth)),
        most_depth_(divide_up(depths().count(), chunks_) * depths().width()),
        row_blocks_(divide_up(rows(), std::max(l2_floats() / 2 / most_depth_, kLeastBlockRows))) {
    const int64_t count = panels_.count();
    const int64_t tasks = cpu.tasks_for(
        row_blocks_ * count, static_cast<double>(rows() * panels_.total() * depths().total()) / kernel().rate);
    const int64_t groups = std::max(divide_up(count, kMostPanels), std::min(tasks, count / kLeastPanels));
    row_parts_ = std::clamp<int64_t>(tasks / groups, 1, row_blocks_);
    const int64_t even = divide_up(round_up(groups * row_parts_, cpu.threads()), row_parts_);
    column_groups_ = tasks == 1 ? groups : std::min(count, even);

    is_skipped_ = scratch_.add<bool>(rows());
    a_offsets_ = scratch_.add<int64_t>(divide_up(rows(), row_blocks_), cpu.threads());
    c_offsets_ = scratch_.add<int64_t>(divide_up(rows(), row_blocks_), cpu.threads());
    kept_ = scratch_.add(divide_up(count, column_groups_) * panel_floats(), cpu.threads());
    // A widened square has whole words at both its ends.
    if (needs_widening(type)) widened_ = scratch_.add((panels_.width() + 16) * depths().width(), cpu.threads());
  }

  std::string name() const override {
    return transposed_name(message("gemm_{}x{}", kernel().tile_rows, panels_.width()), type_);
  }
  const Packer* packer() const override { return &stored_; }

  // Zeros may be skipped only if no weight would make NaN of them.
  int64_t derived_bytes() const override { return 1; }
  std::string derived_name() const override { return "is finite"; }
  void derive(const std::byte* packed, std::byte* derived) const override {
    const std::vector<float> zeros(round_up(stored_.depth(), kMaxLanes));
    std::array<float, kMaxPanelWidth> sums{};
    bool is_finite = true;
    for (int64_t i = 0; i < depths().count(); ++i) {
      micro_.multiply_row({stored_.panel_of({packed}, {}, 0, i), zeros.data(), stored_.depth(), sums.data()});
      is_finite &= are_zeros(sums.data(), depths().columns(i));
    }
    *derived = static_cast<std::byte>(is_finite);
  }

  Prefetch first_weights(const Weights& packed, int thread) const override {
    const Range own = cpu_.own_tasks(task_count(), thread);
    return own.size() > 0 ? source_of(packed, 0, panels_of(own.begin).begin) : Prefetch();
  }

  void run(const LayerCall& call) const override {
    find_skipped_rows(call);
    cpu_.pool.run(task_count(), [&](int64_t task, int thread) {
      const Range blocks = blocks_of(task);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) run_block(call, {task, thread, chunk, block});
      }
    });
  }

 private:
  // A task reads all its rows of A, so it needs several panels to pay for that. More would not stay in L2.
  static constexpr int64_t kLeastPanels = 4;
  static constexpr int64_t kMostPanels = 6;
  static constexpr int64_t kLeastBlockRows = 48;
  // A shorter run would save less than the low tiles beside it cost.
  static constexpr int64_t kLeastSkippedRows = 8;

  struct Block {
    int64_t task;
    int thread;
    int64_t chunk;
    int64_t number;
  };

  static bool are_zeros(const float* first, int64_t count) {
    return std::all_of(first, first + count, [](float x) { return x == 0; });
  }

  const MatrixKernel& kernel() const { return micro_.float_kernel(); }
  /// The stored panels, whose columns are this product's depth.
  const Panels& depths() const { return stored_.panels(); }
  int64_t rows() const { return a_rows_.count(); }
  int64_t panel_floats() const { return most_depth_ * panels_.width(); }
  int64_t task_count() const { return row_parts_ * column_groups_; }
  Range panels_of(int64_t task) const { return share(panels_.count(), column_groups_, task % column_groups_); }
  Range blocks_of(int64_t task) const { return share(row_blocks_, row_parts_, task / column_groups_); }
  Range stored_in(int64_t chunk) const { return share(depths().count(), chunks_, chunk); }
  Range columns_of(int64_t panel) const {
    return {panels_.first(panel), panels_.first(panel) + panels_.columns(panel)};
  }

  float* kept(const LayerCall& call, const Block& at, int64_t panel) const {
    return kept_.in(call.scratch, at.thread) + (panel - panels_of(at.task).begin) * panel_floats();
  }

  void find_skipped_rows(const LayerCall& call) const {
    bool* const first = is_skipped_.in(call.scratch);
    bool* const last = first + rows();
    const bool is_finite = *call.weights.derived != std::byte{};
    cpu_.split(rows(), static_cast<double>(rows() * depths().total()) / 8, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row)
        first[row] = is_finite && are_zeros(call.x + a_rows_.offset(row), depths().total());
    });
    for (bool *run = first, *end = first; run < last; run = end) {
      end = std::find(run, last, !*run);
      if (end - run < kLeastSkippedRows) std::fill(run, end, false);
    }
  }

  Prefetch source_of(const Weights& packed, int64_t chunk, int64_t panel) const {
    Prefetch source = stored_.packed_source(packed.values, 0, stored_in(chunk).begin, columns_of(panel));
    source.count = stored_in(chunk).size();
    source.stride = stored_.packed_offset(0, 1, 0);
    return source;
  }

  // What the thread reads after this panel.
  Prefetch next_source(const LayerCall& call, const Block& at, int64_t panel) const {
    const Range panels = panels_of(at.task);
    const Range blocks = blocks_of(at.task);
    if (panel + 1 < panels.end && at.number == blocks.begin) return source_of(call.weights, at.chunk, panel + 1);
    if (panel + 1 < panels.end || at.number + 1 < blocks.end)
      return {kept(call, at, panel + 1 < panels.end ? panel + 1 : panels.begin), panel_floats() * kFloatBytes};
    if (at.chunk + 1 < chunks_) return source_of(call.weights, at.chunk + 1, panels.begin);
    const bool is_last = at.task + 1 == task_count() || at.task + 1 == cpu_.own_tasks(task_count(), at.thread).end;
    return is_last ? call.upcoming_for(at.thread) : source_of(call.weights, 0, panels_of(at.task + 1).begin);
  }

  void transpose(const LayerCall& call, const Block& at, int64_t panel) const {
    const Range columns = columns_of(panel);
    const Range stored = stored_in(at.chunk);
    float* to = kept(call, at, panel);
    for (int64_t i = stored.begin; i < stored.end; ++i, to += depths().width() * panels_.padded(panel)) {
      const float* from = Weights{call.weights.values + stored_.packed_offset(0, i, columns.begin)}.floats();
      if (needs_widening(type_)) {
        float* widened = widened_.in(call.scratch, at.thread);
        kernel().widen_weights(stored_.panel_of(call.weights, type_, 0, i), stored_.rows_of(columns), widened);
        from = widened + columns.begin % info(type_.format).per_word() * depths().padded(i);
      }
      micro_.copy_block(
          {from, 1, depths().padded(i), depths().columns(i), columns.size(), to, panels_.padded(panel), true});
    }
  }

  void run_block(const LayerCall& call, const Block& at) const {
    const Range panels = panels_of(at.task);
    const Range block = share(rows(), row_blocks_, at.number);
    const bool* is_skipped = is_skipped_.in(call.scratch);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      if (at.number == blocks_of(at.task).begin) transpose(call, at, panel);
      for (Range run{block.begin, block.begin}; run.begin < block.end; run.begin = run.end) {
        run.end = std::find(is_skipped + run.begin, is_skipped + block.end, !is_skipped[run.begin]) - is_skipped;
        multiply(call, at, panel, run, is_skipped[run.begin]);
      }
    }
  }

  void multiply(const LayerCall& call, const Block& at, int64_t panel, Range run, bool is_skipped) const {
    const int64_t first = depths().first(stored_in(at.chunk).begin);
    const int64_t depth = std::min(depths().first(stored_in(at.chunk).end), depths().total()) - first;
    PanelProduct product{.rows = run.size(),
                         .columns = panels_.columns(panel),
                         .a = a_rows_.rows(call.x + first, run, a_offsets_.in(call.scratch, at.thread)),
                         .a_step = 1,
                         .segments = kOneSegment,
                         .segment_count = is_skipped ? 0 : 1,
                         .depth = is_skipped ? 0 : depth,
                         .b = kept(call, at, panel),
                         .b_stride = panels_.padded(panel),
                         .c = c_rows_.rows(call.y + panels_.first(panel), run, c_offsets_.in(call.scratch, at.thread)),
                         .accumulate = at.chunk > 0,
                         .next_b = next_source(call, at, panel)};
    product.epilogue = shifted(call.epilogue, panels_.first(panel), product.c.first - call.y);
    // The addend goes in first, because it may be the very memory that C is written to.
    if (product.accumulate) product.epilogue.bias = product.epilogue.addend = nullptr;
    if (at.chunk + 1 < chunks_) product.epilogue.activation = Activation::None;
    kernel().multiply(product);
  }

  WeightType type_;
  Walk a_rows_, c_rows_;
  PanelWeights stored_;
  Panels panels_;
  int64_t chunks_;
  int64_t most_depth_;
  int64_t row_blocks_;
  int64_t row_parts_;
  int64_t column_groups_;
  Area<bool> is_skipped_;
  Area<int64_t> a_offsets_, c_offsets_;
  Area<> kept_, widened_;
};

// For any kernel. A run of float32 panels is itself a strided matrix, which an ordinary product can read. Narrow panels
// are widened first.
class TransposedGemm : public Layer {
 public:
  TransposedGemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu)
      : Layer(cpu),
        type_(options.weights),
        a_step_(shape.depth[0].a),
        stored_(stored_panels(shape, type_.format, cpu)),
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
    if (needs_widening(type_)) widened_ = scratch_.add(most_panels * panels.width() * padded_columns_);
  }

  std::string name() const override { return transposed_name(chunks_[0].product->name(), type_); }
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
    if (!needs_widening(type_)) return {call.weights.values + stored_.packed_offset(0, range.begin, 0)};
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
  const int64_t rows = Walk(shape.rows, &Axis::a).count();
  const ProductNeeds needs = float_needs(rows, shape.columns.size, std::min(shape.depth[0].size, kChunkDepth),
                                         {.products = options.products, .least_parts = options.least_parts});
  if (&choose_matrix_kernel(needs, *cpu.micro) == &cpu.micro->float_kernel() && shape.depth[0].a == 1 &&
      Walk(shape.batch, &Axis::c).count() == 1)
    return std::make_unique<StreamedTransposedGemm>(shape, options.weights, cpu);
  return std::make_unique<TransposedGemm>(shape, options, cpu);
}

}  // namespace kiln::kernels
