// A contraction as panels of B times blocks of A's rows.
#include <array>

#include "core/format.h"
#include "kernels/gemm/blocking.h"
#include "kernels/gemm/matrix_choice.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

// Deep enough that loading and storing C is a small part of a tile, shallow enough to leave L2 room for A's rows.
constexpr int64_t kBlockDepth = 768;
// A weight gradient steps through the rows of both operands. More of them would overfill the sets of L2 that they all
// fall in.
constexpr int64_t kTransposedBlockDepth = 256;
// A panel that is widened for only a few rows stays in L1 too.
constexpr int64_t kFewRows = 64;
constexpr int64_t kWidenedWords = 6144;
constexpr int64_t kLeastWidenedDepth = 128;
// Tiles take so little time over a block that it must be deep to pay for storing its sums. Split operands are larger.
constexpr int64_t kTileBlockDepth = 384;
// Runs this short cost more to start than to look each element up.
constexpr int64_t kShortRun = 12;

// A stretch of the depth: whole segments of A's rows, or part of one.
struct DepthBlock {
  int64_t first;
  int64_t first_segment;
  int64_t segments;
  int64_t skipped;
  int64_t length;

  int64_t depth() const { return segments * length; }
  Range depths() const { return {first, first + depth()}; }
};

// Segments are cut only between the kernel's steps, and those of one element only between words.
std::vector<DepthBlock> depth_blocks(int64_t depth, int64_t run, int64_t most, int64_t step) {
  if (depth == 0) return {{0, 0, 0, 0, 0}};
  const int64_t segments = depth / run;
  const auto piece_of = [](int64_t total, int64_t unit, int64_t count, int64_t index) {
    const Range units = share(divide_up(total, unit), count, index);
    return Range{units.begin * unit, std::min(units.end * unit, total)};
  };
  std::vector<DepthBlock> blocks;
  if (run > most) {
    const int64_t pieces = divide_up(run, most);
    for (int64_t i = 0; i < segments * pieces; ++i) {
      const Range piece = piece_of(run, step, pieces, i % pieces);
      blocks.push_back({i / pieces * run + piece.begin, i / pieces, 1, piece.begin, piece.size()});
    }
    return blocks;
  }
  const int64_t count = divide_up(segments, most / run);
  for (int64_t i = 0; i < count; ++i) {
    const Range group = piece_of(segments, run == 1 ? std::max<int64_t>(step, 4) : 1, count, i);
    blocks.push_back({group.begin * run, group.begin, group.size(), 0, run});
  }
  return blocks;
}

enum class WeightAccess : uint8_t {
  Prepacked,
  /// Rows of whole vectors, close together, need no packing.
  InPlace,
  /// Several row blocks would each pack the same panel, so one pass packs them all.
  PackedFirst,
  PackedByTask,
};

class Gemm : public Layer {
 public:
  Gemm(const Contraction& shape, const Contraction& weights, const MatrixKernel& kernel, const LayerOptions& options,
       bool takes_words, const CpuContext& cpu)
      : Layer(cpu),
        kernel_(kernel),
        takes_words_(takes_words),
        type_(options.weights),
        a_batch_(shape.batch, &Axis::a),
        c_batch_(shape.batch, &Axis::c),
        a_rows_(shape.rows, &Axis::a),
        c_rows_(shape.rows, &Axis::c),
        a_depth_(shape.depth, &Axis::a),
        bias_per_batch_(shape.bias_per_batch),
        weights_(weights, type_.format,
                 layout_for(options.prepacked ? type_.format : Format::Float32, kernel, takes_words), cpu),
        panels_(weights_.panels()) {
    const bool is_transposed = std::abs(a_depth_.step()) > 1;
    const bool gathers =
        rounds_a() || (takes_words && a_depth_.step() != 1) || (!a_depth_.is_linear() && a_depth_.run() <= kShortRun);
    const int64_t run = gathers ? 1 : a_depth_.run();
    int64_t most = is_transposed ? kTransposedBlockDepth : kBlockDepth;
    if (widens() && rows() <= kFewRows) most = std::clamp(kWidenedWords / panels_.width(), kLeastWidenedDepth, most);
    if (kernel.step_words >= kMaxLanes) most = splits() ? kTileBlockDepth : std::max(most, kTileBlockDepth);
    blocks_ = depth_blocks(depth(), run, most, int64_t{kernel.step_words} * (takes_words ? 1 : kernel.depth_alignment));
    for (int64_t k = 0; k < depth() && !rounds_a(); k += run) segments_.push_back(a_depth_.offset(k));
    int64_t block_depth = 0;
    for (const DepthBlock& block : blocks_) block_depth = std::max(block_depth, block.depth());
    blocking_ = choose_blocking({batch(), rows(), columns(), depth(), block_depth, std::ssize(blocks_), is_transposed,
                                 is_transposed && !options.prepacked},
                                kernel, cpu);
    access_ = options.prepacked ? WeightAccess::Prepacked : choose_access();
    // A transposed A uses a few floats of each line it touches; that is worth a copy once several panels read it.
    packs_a_ = rounds_a() || (splits() && a_depth_.step() != 1) ||
               (is_transposed && panels_.count() > 2 * blocking_.column_groups);

    const int64_t block_rows = divide_up(rows(), blocking_.row_blocks);
    a_offsets_ = scratch_.add<int64_t>(block_rows, cpu.threads());
    c_offsets_ = scratch_.add<int64_t>(block_rows, cpu.threads());
    if (packs_a_) a_block_ = scratch_.add(block_rows * (block_depth + 2 * micro_.lanes), cpu.threads());
    // A widened block has whole words at both its ends.
    if (access_ == WeightAccess::PackedByTask || widens())
      packing_ = scratch_.add((block_depth + 16) * panels_.width(), cpu.threads());
    if (splits()) {
      a_parts_ = scratch_.add(block_rows * parts_stride(block_depth), cpu.threads());
      b_parts_ = scratch_.add(parts_stride(block_depth) * panels_.width(), cpu.threads());
    }
    if (access_ == WeightAccess::PackedFirst) packing_ = scratch_.add(weights_.packed_bytes() / kFloatBytes);
    if (blocking_.depth_parts > 1) partial_sums_ = scratch_.add(batch() * rows() * columns(), blocking_.depth_parts);
  }

  std::string name() const override {
    return message("{}gemm_{}x{}{}", kernel_.name, kernel_.tile_rows, panels_.width(),
                   info(type_.format).bits < info(kernel_.weights).bits && !info(kernel_.input).is_integer()
                       ? message("_{}_weights", type_.format)
                       : "");
  }
  const Packer* packer() const override { return &weights_; }

  // Bytes come with a zero point.
  int64_t derived_bytes() const override { return info(kernel_.input).bits == 8 ? weights_.column_sums_bytes() : 0; }
  std::string derived_name() const override { return "column sums"; }
  void derive(const std::byte* packed, std::byte* derived) const override { weights_.sum_columns(packed, derived); }

  Prefetch first_weights(const Weights& packed, int thread) const override {
    const Range own = cpu_.own_tasks(task_count(), thread);
    return own.size() > 0 ? first_source(packed, own.begin) : Prefetch();
  }

  void run(const LayerCall& request) const override {
    LayerCall call = request;
    if (access_ == WeightAccess::PackedFirst) {
      weights_.pack(call.weights.values, reinterpret_cast<std::byte*>(packing_.in(call.scratch)));
      call.weights = Weights::of(packing_.in(call.scratch));
    }
    cpu_.pool.run(task_count(), [&](int64_t index, int thread) { run_task(call, index, thread); });
    if (blocking_.depth_parts > 1) add_partial_sums(call);
  }

 private:
  struct Task {
    int64_t entry;
    int64_t part;
    Range rows;
    Range panels;
    Range blocks;
  };

  int64_t batch() const { return a_batch_.count(); }
  int64_t rows() const { return a_rows_.count(); }
  int64_t depth() const { return a_depth_.count(); }
  int64_t columns() const { return panels_.total(); }
  bool splits() const { return kernel_.parts > 1; }
  bool rounds_a() const { return kernel_.pack_input != nullptr && !takes_words_ && !splits(); }
  int64_t parts_stride(int64_t depth) const { return odd_stride(divide_up(depth, 2) * kernel_.parts); }
  bool widens() const { return weights_.format() != kernel_.weights || type_.group_size > 0; }
  Range weight_depths(const DepthBlock& block) const {
    const int64_t unit = takes_words_ ? kernel_.depth_alignment : 1;
    return {block.first * unit, (block.first + block.depth()) * unit};
  }
  int64_t task_count() const {
    return batch() * blocking_.depth_parts * blocking_.row_blocks * blocking_.column_groups;
  }

  WeightAccess choose_access() const {
    const std::optional<int64_t> stride = weights_.plain_stride();
    if (stride && (*stride <= 2 * panels_.width() || divide_up(rows(), blocking_.row_blocks) <= 2 * kernel_.tile_rows))
      return WeightAccess::InPlace;
    return blocking_.row_blocks > 2 && rows() > depth() / 4 ? WeightAccess::PackedFirst : WeightAccess::PackedByTask;
  }

  // A thread takes a run of tasks, so the slower-moving index is the one that the threads divide: the larger side.
  Task task_at(int64_t index) const {
    const int64_t per_part = blocking_.row_blocks * blocking_.column_groups;
    const int64_t within = index % per_part;
    const bool by_rows = rows() >= columns();
    const int64_t part = index / per_part % blocking_.depth_parts;
    return {
        index / per_part / blocking_.depth_parts, part,
        share(rows(), blocking_.row_blocks, by_rows ? within / blocking_.column_groups : within % blocking_.row_blocks),
        share(panels_.count(), blocking_.column_groups,
              by_rows ? within % blocking_.column_groups : within / blocking_.row_blocks),
        share(std::ssize(blocks_), blocking_.depth_parts, part)};
  }

  // The memory that one panel's block of B comes from.
  Prefetch source_of(const Weights& weights, int64_t entry, int64_t panel, const DepthBlock& block) const {
    return access_ == WeightAccess::Prepacked || access_ == WeightAccess::PackedFirst
               ? weights_.packed_source(weights.values, entry, panel, weight_depths(block))
               : weights_.plain_source(weights.values, entry, panel, weight_depths(block));
  }

  Prefetch first_source(const Weights& weights, int64_t index) const {
    const Task task = task_at(index);
    return source_of(weights, task.entry, task.panels.begin, blocks_[task.blocks.begin]);
  }

  Prefetch next_source(const LayerCall& call, int64_t index, int thread, const Task& task, int64_t block,
                       int64_t panel) const {
    if (panel + 1 < task.panels.end) return source_of(call.weights, task.entry, panel + 1, blocks_[block]);
    if (block + 1 < task.blocks.end) return source_of(call.weights, task.entry, task.panels.begin, blocks_[block + 1]);
    return is_last(index, thread) ? call.upcoming_for(thread) : first_source(call.weights, index + 1);
  }

  bool is_last(int64_t index, int thread) const {
    return index + 1 == task_count() || index + 1 == cpu_.own_tasks(task_count(), thread).end;
  }

  // The memory that a block of A comes from, unless it is too large to wait in L2 beside the present one.
  Prefetch source_of(const float* x, const Task& task, const DepthBlock& block) const {
    constexpr int64_t kPiece = 256;
    if (block.depth() == 0) return {};
    const auto offset = [&](int64_t row, int64_t k) { return a_rows_.offset(row) + a_depth_.offset(k); };
    const int64_t first = offset(task.rows.begin, block.first);
    const int64_t span = offset(task.rows.end - 1, block.first + block.depth() - 1) + 1 - first;
    Prefetch source{x + a_batch_.offset(task.entry) + first, kPiece * kFloatBytes, span / kPiece, kPiece * kFloatBytes};
    if (a_rows_.is_linear() && a_depth_.is_linear() && span > task.rows.size() * block.depth()) {
      const bool by_rows = a_depth_.step() == 1;
      source = {source.first, (by_rows ? block.depth() : task.rows.size()) * kFloatBytes,
                by_rows ? task.rows.size() : block.depth(), (by_rows ? a_rows_.step() : a_depth_.step()) * kFloatBytes};
    }
    return source.count > 0 && source.count * source.bytes <= l2_floats() * kFloatBytes * 2 / 5 ? source : Prefetch();
  }

  Prefetch next_rows(const float* x, int64_t index, int thread, const Task& task, int64_t block) const {
    if (block + 1 < task.blocks.end) return source_of(x, task, blocks_[block + 1]);
    if (is_last(index, thread)) return {};
    const Task next = task_at(index + 1);
    const bool is_same = next.entry == task.entry && next.rows.begin == task.rows.begin && next.blocks.begin == block;
    return is_same ? Prefetch() : source_of(x, next, blocks_[next.blocks.begin]);
  }

  void pack_a(const float* a, Range range, const DepthBlock& block, float* to, PanelProduct& product) const {
    const int64_t stride = round_up(block.depth(), micro_.lanes) | micro_.lanes;  // an odd count of vectors
    const bool rounds = rounds_a();
    const bool reads_in_place = rounds && a_depth_.is_linear() && a_depth_.step() == 1;
    if (!reads_in_place) {
      a_rows_.each_run(range, [&](int64_t row, int64_t rows) {
        a_depth_.each_run(block.depths(), [&](int64_t k, int64_t count) {
          micro_.copy_block({a + a_rows_.offset(row) + a_depth_.offset(k), a_rows_.step(), a_depth_.step(), rows, count,
                             to + (row - range.begin) * stride + k - block.first, stride});
        });
      });
    }
    if (rounds) {
      const Rows<const float> lying{static_cast<const float*>(product.a.first) + block.first, product.a.stride,
                                    product.a.offsets};
      kernel_.pack_input(
          {reads_in_place ? lying : Rows<const float>{to, stride}, range.size(), block.depth(), {to, stride}});
    }
    product.a = {to, stride};
    product.a_step = 1;
    product.segments = kOneSegment;
    product.segment_count = 1;
    product.depth = rounds ? divide_up(block.depth(), kernel_.depth_alignment) : block.depth();
  }

  void point_at_b(const LayerCall& call, int64_t entry, int64_t panel, const DepthBlock& block, int thread,
                  PanelProduct& product) const {
    product.b_stride = panels_.padded(panel);
    if (access_ == WeightAccess::InPlace) {
      product.b = call.weights.floats() + weights_.plain_offset(entry, panel, block.first);
      product.b_stride = weights_.plain_stride().value();
    } else if (access_ == WeightAccess::PackedByTask) {
      product.b = packing_.in(call.scratch, thread);
      weights_.pack_block(call.weights.values, entry, panel, weight_depths(block), packing_.in(call.scratch, thread));
    } else if (widens()) {
      float* widened = packing_.in(call.scratch, thread);
      const Range depths = weight_depths(block);
      kernel_.widen_weights(weights_.panel_of(call.weights, type_, entry, panel), weights_.rows_of(depths), widened);
      product.b =
          widened + depths.begin % info(weights_.format()).per_word() / kernel_.depth_alignment * product.b_stride;
    } else {
      product.b = call.weights.values + weights_.packed_offset(entry, panel, weight_depths(block).begin);
    }
  }

  void run_task(const LayerCall& call, int64_t index, int thread) const {
    const Task task = task_at(index);

    const bool partial = blocking_.depth_parts > 1;
    const float* a = call.x + a_batch_.offset(task.entry);
    const Rows<const float> a_rows = a_rows_.rows(a, task.rows, a_offsets_.in(call.scratch, thread));
    const Rows<float> c_rows =
        partial ? Rows<float>{partial_sums_.in(call.scratch, task.part) +
                                  (task.entry * rows() + task.rows.begin) * columns(),
                              columns()}
                : c_rows_.rows(call.y + c_batch_.offset(task.entry), task.rows, c_offsets_.in(call.scratch, thread));
    for (int64_t number = task.blocks.begin; number < task.blocks.end; ++number) {
      const DepthBlock& block = blocks_[number];
      PanelProduct product{.rows = task.rows.size(),
                           .a = a_rows,
                           .a_step = a_depth_.step(),
                           .segments = packs_a_ ? kOneSegment : segments_.data() + block.first_segment,
                           .segment_count = block.segments,
                           .depth = block.length,
                           .c = c_rows,
                           .accumulate = number > task.blocks.begin};
      product.c_is_near = product.accumulate && task.rows.size() * task.panels.size() * panels_.width() <= l2_floats();
      product.a.first = after_words(product.a.first, block.skipped * a_depth_.step());
      if (packs_a_) pack_a(a, task.rows, block, a_block_.in(call.scratch, thread), product);
      const bool has_parts =
          splits() && !kernel_.pack_input({{static_cast<const float*>(product.a.first) + product.segments[0],
                                            product.a.stride, product.a.offsets},
                                           product.rows,
                                           product.depth,
                                           {a_parts_.in(call.scratch, thread), parts_stride(product.depth)}});
      const Prefetch ahead = next_rows(call.x, index, thread, task, number);
      for (int64_t panel = task.panels.begin; panel < task.panels.end; ++panel) {
        point_at_b(call, task.entry, panel, block, thread, product);
        product.columns = panels_.columns(panel);
        product.c.first = c_rows.first + panels_.first(panel);
        if (!partial) {
          product.epilogue =
              shifted(call.epilogue, bias_start(task.entry) + panels_.first(panel), product.c.first - call.y);
        }
        // The addend goes in first, because it may be the very memory that C is written to.
        if (product.accumulate) product.epilogue.bias = product.epilogue.addend = nullptr;
        if (number + 1 < task.blocks.end) product.epilogue.activation = Activation::None;
        if (call.zero_point != 0 && number == 0) {
          product.zero_point = call.zero_point;
          product.column_sums =
              reinterpret_cast<const int32_t*>(call.weights.derived) + task.entry * columns() + panels_.first(panel);
        }
        product.next_b = next_source(call, index, thread, task, number, panel);
        const Range pieces = share(ahead.count, task.panels.size(), panel - task.panels.begin);
        product.next_a = pieces_of(ahead, pieces);
        splits() ? multiply_parts(call, product, has_parts, thread) : kernel_.multiply(product);
      }
    }
  }

  // The range guard: a block with a number that splitting would spoil is multiplied whole.
  void multiply_parts(const LayerCall& call, PanelProduct product, bool a_has_parts, int thread) const {
    const int64_t width = round_up(product.columns, kernel_.column_alignment);
    float* b = b_parts_.in(call.scratch, thread);
    if (!a_has_parts ||
        kernel_.pack_weights({static_cast<const float*>(product.b), product.b_stride}, product.depth, width, b))
      return micro_.float_kernel().multiply(product);
    product.a = {a_parts_.in(call.scratch, thread), parts_stride(product.depth)};
    product.segments = kOneSegment;
    product.depth = divide_up(product.depth, 2);
    product.b = b;
    product.b_stride = width;
    kernel_.multiply(product);
  }

  int64_t bias_start(int64_t entry) const { return bias_per_batch_ ? entry * columns() : 0; }

  void add_partial_sums(const LayerCall& call) const {
    constexpr int64_t kStrip = 64;
    const auto cycles = static_cast<double>(batch() * rows() * columns() * blocking_.depth_parts) / 4;
    cpu_.split(batch() * rows(), cycles, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const auto part = [&](int64_t number) { return partial_sums_.in(call.scratch, number) + row * columns(); };
        for (int64_t first = 0; first < columns(); first += kStrip) {
          const int64_t count = std::min(kStrip, columns() - first);
          std::array<double, kStrip> totals{};
          for (int64_t number = 0; number < blocking_.depth_parts; ++number)
            micro_.add_column_sums(part(number) + first, 1, count, totals.data());
          for (int64_t i = 0; i < count; ++i) part(0)[first + i] = static_cast<float>(totals[i]);
        }
        const int64_t offset = c_batch_.offset(row / rows()) + c_rows_.offset(row % rows());
        micro_.finish_row(part(0), columns(), shifted(call.epilogue, bias_start(row / rows()), offset));
        std::copy_n(part(0), columns(), call.y + offset);
      }
    });
  }

  const MatrixKernel& kernel_;
  /// Whether the input is in the kernel's format already. The depth then counts its words.
  bool takes_words_;
  WeightType type_;
  Walk a_batch_, c_batch_, a_rows_, c_rows_, a_depth_;
  bool bias_per_batch_;
  PanelWeights weights_;
  Panels panels_;
  std::vector<DepthBlock> blocks_;
  Sizes segments_;
  Blocking blocking_;
  WeightAccess access_;
  bool packs_a_;
  Area<int64_t> a_offsets_, c_offsets_;
  Area<> a_block_, packing_, a_parts_, b_parts_, partial_sums_;
};

}  // namespace

std::unique_ptr<Layer> plan_gemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu) {
  const Walk depth(shape.depth, &Axis::a);
  ProductNeeds needs = float_needs(Walk(shape.rows, &Axis::a).count(), shape.columns.size, depth.count(), options);
  if (!depth.is_linear() || depth.count() == 0) needs.least_parts = 0;
  return std::make_unique<Gemm>(shape, shape, choose_matrix_kernel(needs, *cpu.micro), options, false, cpu);
}

std::unique_ptr<Layer> plan_gemm_of_words(const Contraction& words, const Contraction& weights,
                                          const MatrixKernel& kernel, const LayerOptions& options,
                                          const CpuContext& cpu) {
  return std::make_unique<Gemm>(words, weights, kernel, options, true, cpu);
}

}  // namespace kiln::kernels
