#include "kernels/contraction.h"

#include "core/format.h"
#include "kernels/blocking.h"

namespace kiln::kernels {
namespace {

// Deep enough that loading and storing C is a small part of a tile, shallow enough to leave L2 room for A's rows.
constexpr int64_t kBlockDepth = 768;
// A weight gradient steps through the rows of both operands. So few of them keep a panel in L1, and cannot overfill
// the sets of L2 that they all fall in.
constexpr int64_t kTransposedBlockDepth = 128;

// A stretch of the depth: whole runs of A's innermost loop, or part of one.
struct DepthBlock {
  int64_t first;
  int64_t first_segment;
  int64_t segments;
  int64_t skipped;
  int64_t length;

  int64_t depth() const { return segments * length; }
};

std::vector<DepthBlock> depth_blocks(const Walk& depth, int64_t most) {
  if (depth.count() == 0) return {{0, 0, 0, 0, 0}};
  const int64_t segments = depth.count() / depth.run();
  std::vector<DepthBlock> blocks;
  if (depth.run() > most) {
    const int64_t pieces = divide_up(depth.run(), most);
    for (int64_t i = 0; i < segments * pieces; ++i) {
      const Range piece = share(depth.run(), pieces, i % pieces);
      blocks.push_back({i / pieces * depth.run() + piece.begin, i / pieces, 1, piece.begin, piece.size()});
    }
  } else {
    const int64_t count = divide_up(segments, most / depth.run());
    for (int64_t i = 0; i < count; ++i) {
      const Range group = share(segments, count, i);
      blocks.push_back({group.begin * depth.run(), group.begin, group.size(), 0, depth.run()});
    }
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
  Gemm(const Contraction& shape, const LayerOptions& options, const Machine& machine)
      : Layer(machine),
        a_batch_(shape.batch, &Axis::a),
        b_batch_(shape.batch, &Axis::b),
        c_batch_(shape.batch, &Axis::c),
        a_rows_(shape.rows, &Axis::a),
        c_rows_(shape.rows, &Axis::c),
        a_depth_(shape.depth, &Axis::a),
        b_depth_(shape.depth, &Axis::b),
        columns_(shape.columns),
        bias_per_batch_(shape.bias_per_batch),
        panels_(columns_.size, micro_),
        blocks_(depth_blocks(a_depth_, std::abs(a_depth_.step()) > 1 ? kTransposedBlockDepth : kBlockDepth)) {
    for (int64_t k = 0; k < depth(); k += a_depth_.run()) segments_.push_back(a_depth_.offset(k));
    int64_t block_depth = 0;
    for (const DepthBlock& block : blocks_) block_depth = std::max(block_depth, block.depth());
    blocking_ = choose_blocking({batch(), rows(), columns_.size, depth(), block_depth, std::ssize(blocks_)}, machine);
    access_ = options.prepacked ? WeightAccess::Prepacked : choose_access();
    // A transposed A uses a few floats of each line it touches; that is worth a copy once several panels read it.
    packs_a_ = std::abs(a_depth_.step()) > 1 && panels_.count() > 2 * blocking_.column_groups;

    const int64_t block_rows = divide_up(rows(), blocking_.row_blocks);
    a_offsets_ = scratch_.add<int64_t>(block_rows, machine.threads());
    c_offsets_ = scratch_.add<int64_t>(block_rows, machine.threads());
    if (packs_a_) a_block_ = scratch_.add(block_rows * (block_depth + 2 * micro_.lanes), machine.threads());
    if (access_ == WeightAccess::PackedByTask)
      packing_ = scratch_.add(block_depth * panels_.width(), machine.threads());
    if (access_ == WeightAccess::PackedFirst) packing_ = scratch_.add(Gemm::packed_floats());
    if (blocking_.depth_parts > 1)
      partial_sums_ = scratch_.add(batch() * rows() * columns_.size, blocking_.depth_parts);
  }

  std::string name() const override { return message("gemm_{}x{}", micro_.tile_rows, panels_.width()); }
  std::string packing_name() const override { return message("panels of {} by {}", panels_.width(), batch()); }
  int64_t packed_floats() const override { return batch() * depth() * panels_.padded_columns(); }

  void pack(const float* weights, float* packed) const override {
    machine_.split(batch() * panels_.count(), static_cast<double>(packed_floats()), [&](Range range, int) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t entry = i / panels_.count();
        const int64_t panel = i % panels_.count();
        pack_panel(weights + b_batch_.offset(entry), panel, {0, depth()}, packed + packed_offset(entry, panel, 0));
      }
    });
  }

  void run(const LayerCall& request) const override {
    LayerCall call = request;
    if (access_ == WeightAccess::PackedFirst) {
      pack(call.weights, packing_.in(call.scratch));
      call.weights = packing_.in(call.scratch);
    }
    machine_.pool.run(task_count(), [&](int64_t index, int slot) { run_task(call, index, slot); });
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
  int64_t task_count() const {
    return batch() * blocking_.depth_parts * blocking_.row_blocks * blocking_.column_groups;
  }

  WeightAccess choose_access() const {
    const bool whole_vectors = columns_.b == 1 && columns_.size % micro_.lanes == 0 && b_depth_.is_linear();
    const bool close_together = b_depth_.step() <= 2 * panels_.width();
    if (whole_vectors && (close_together || divide_up(rows(), blocking_.row_blocks) <= 2 * micro_.tile_rows))
      return WeightAccess::InPlace;
    return blocking_.row_blocks > 2 && rows() > depth() / 4 ? WeightAccess::PackedFirst : WeightAccess::PackedByTask;
  }

  // A thread takes a run of tasks, so the slower-moving index is the one that the threads divide: the larger side.
  Task task_at(int64_t index) const {
    const int64_t per_part = blocking_.row_blocks * blocking_.column_groups;
    const int64_t within = index % per_part;
    const bool by_rows = rows() >= columns_.size;
    const int64_t part = index / per_part % blocking_.depth_parts;
    return {
        index / per_part / blocking_.depth_parts, part,
        share(rows(), blocking_.row_blocks, by_rows ? within / blocking_.column_groups : within % blocking_.row_blocks),
        share(panels_.count(), blocking_.column_groups,
              by_rows ? within % blocking_.column_groups : within / blocking_.row_blocks),
        share(std::ssize(blocks_), blocking_.depth_parts, part)};
  }

  int64_t packed_offset(int64_t entry, int64_t panel, int64_t k) const {
    return (entry * panels_.padded_columns() + panels_.first(panel)) * depth() + k * panels_.padded(panel);
  }

  void pack_panel(const float* b, int64_t panel, Range depths, float* to) const {
    const int64_t width = panels_.padded(panel);
    for (int64_t k = depths.begin; k < depths.end;) {
      const int64_t count = std::min(depths.end - k, b_depth_.run() - k % b_depth_.run());
      micro_.copy_block({b + b_depth_.offset(k) + panels_.first(panel) * columns_.b, b_depth_.step(), columns_.b, count,
                         panels_.columns(panel), to + (k - depths.begin) * width, width, true});
      k += count;
    }
  }

  // The memory that one panel's block of B comes from.
  Prefetch source_of(const float* weights, int64_t entry, int64_t panel, const DepthBlock& block) const {
    if (access_ == WeightAccess::Prepacked || access_ == WeightAccess::PackedFirst) {
      return {weights + packed_offset(entry, panel, block.first), block.depth() * panels_.padded(panel) * kFloatBytes};
    }
    if (!b_depth_.is_linear()) return {};
    const float* first =
        weights + b_batch_.offset(entry) + b_depth_.offset(block.first) + panels_.first(panel) * columns_.b;
    if (columns_.b == 1)
      return {first, panels_.columns(panel) * kFloatBytes, block.depth(), b_depth_.step() * kFloatBytes};
    if (b_depth_.step() != 1 || columns_.b != depth()) return {};
    // The panel's rows are one stretch of memory, of which this block asks for its share.
    return {first + block.first * (panels_.columns(panel) - 1), block.depth() * panels_.columns(panel) * kFloatBytes};
  }

  Prefetch next_source(const float* weights, int64_t index, const Task& task, int64_t block, int64_t panel) const {
    if (panel + 1 < task.panels.end) return source_of(weights, task.entry, panel + 1, blocks_[block]);
    if (block + 1 < task.blocks.end) return source_of(weights, task.entry, task.panels.begin, blocks_[block + 1]);
    if (index + 1 == task_count()) return {};
    const Task next = task_at(index + 1);
    return source_of(weights, next.entry, next.panels.begin, blocks_[next.blocks.begin]);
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

  Prefetch next_rows(const float* x, int64_t index, const Task& task, int64_t block) const {
    if (block + 1 < task.blocks.end) return source_of(x, task, blocks_[block + 1]);
    if (index + 1 == task_count()) return {};
    const Task next = task_at(index + 1);
    const bool is_same = next.entry == task.entry && next.rows.begin == task.rows.begin && next.blocks.begin == block;
    return is_same ? Prefetch() : source_of(x, next, blocks_[next.blocks.begin]);
  }

  template <class T>
  static Rows<T> rows_of(T* matrix, const Walk& walk, Range range, int64_t* table) {
    if (walk.is_linear()) return {matrix + range.begin * walk.step(), walk.step()};
    walk.list(range, table);
    return {matrix, 0, table};
  }

  void pack_a(const float* a, Range range, const DepthBlock& block, float* to, PanelProduct& product) const {
    const int64_t stride = round_up(block.depth(), micro_.lanes) | micro_.lanes;  // an odd count of vectors
    for (int64_t row = range.begin; row < range.end;) {
      const int64_t count = std::min(range.end - row, a_rows_.run() - row % a_rows_.run());
      for (int64_t segment = 0; segment < block.segments; ++segment) {
        micro_.copy_block({a + a_rows_.offset(row) + a_depth_.offset(block.first + segment * block.length),
                           a_rows_.step(), a_depth_.step(), count, block.length,
                           to + (row - range.begin) * stride + segment * block.length, stride});
      }
      row += count;
    }
    product.a = {to, stride};
    product.a_step = 1;
    product.segments = kOneSegment;
    product.segment_count = 1;
    product.depth = block.depth();
  }

  void point_at_b(const LayerCall& call, int64_t entry, int64_t panel, const DepthBlock& block, int slot,
                  PanelProduct& product) const {
    product.b_stride = panels_.padded(panel);
    if (access_ == WeightAccess::InPlace) {
      product.b = call.weights + b_batch_.offset(entry) + block.first * b_depth_.step() + panels_.first(panel);
      product.b_stride = b_depth_.step();
    } else if (access_ == WeightAccess::PackedByTask) {
      float* packed = packing_.in(call.scratch, slot);
      pack_panel(call.weights + b_batch_.offset(entry), panel, {block.first, block.first + block.depth()}, packed);
      product.b = packed;
    } else {
      product.b = call.weights + packed_offset(entry, panel, block.first);
    }
  }

  void run_task(const LayerCall& call, int64_t index, int slot) const {
    const Task task = task_at(index);
    const bool partial = blocking_.depth_parts > 1;
    const float* a = call.x + a_batch_.offset(task.entry);
    const Rows<const float> a_rows = rows_of(a, a_rows_, task.rows, a_offsets_.in(call.scratch, slot));
    const Rows<float> c_rows =
        partial ? Rows<float>{partial_sums_.in(call.scratch, task.part) +
                                  (task.entry * rows() + task.rows.begin) * columns_.size,
                              columns_.size}
                : rows_of(call.y + c_batch_.offset(task.entry), c_rows_, task.rows, c_offsets_.in(call.scratch, slot));
    for (int64_t number = task.blocks.begin; number < task.blocks.end; ++number) {
      const DepthBlock& block = blocks_[number];
      PanelProduct product{.rows = task.rows.size(),
                           .a = a_rows,
                           .a_step = a_depth_.step(),
                           .segments = segments_.data() + block.first_segment,
                           .segment_count = block.segments,
                           .depth = block.length,
                           .c = c_rows,
                           .accumulate = number > task.blocks.begin};
      product.c_is_near = product.accumulate && task.rows.size() * task.panels.size() * panels_.width() <= l2_floats();
      product.a.first += block.skipped * a_depth_.step();
      if (packs_a_) pack_a(a, task.rows, block, a_block_.in(call.scratch, slot), product);
      const Prefetch ahead = next_rows(call.x, index, task, number);
      for (int64_t panel = task.panels.begin; panel < task.panels.end; ++panel) {
        point_at_b(call, task.entry, panel, block, slot, product);
        product.columns = panels_.columns(panel);
        product.c.first = c_rows.first + panels_.first(panel);
        if (!partial) {
          product.epilogue =
              shifted(call.epilogue, bias_start(task.entry) + panels_.first(panel), product.c.first - call.y);
        }
        // The addend goes in first, because it may be the very memory that C is written to.
        if (product.accumulate) product.epilogue.bias = product.epilogue.addend = nullptr;
        if (number + 1 < task.blocks.end) product.epilogue.activation = Activation::None;
        product.next_b = next_source(call.weights, index, task, number, panel);
        const Range pieces = share(ahead.count, task.panels.size(), panel - task.panels.begin);
        product.next_a = {static_cast<const char*>(ahead.first) + pieces.begin * ahead.stride, ahead.bytes,
                          pieces.size(), ahead.stride};
        micro_.multiply_panel(product);
      }
    }
  }

  int64_t bias_start(int64_t entry) const { return bias_per_batch_ ? entry * columns_.size : 0; }

  void add_partial_sums(const LayerCall& call) const {
    const auto cycles = static_cast<double>(batch() * rows() * columns_.size * blocking_.depth_parts) / 4;
    machine_.split(batch() * rows(), cycles, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const auto part = [&](int64_t number) { return partial_sums_.in(call.scratch, number) + row * columns_.size; };
        for (int64_t number = 1; number < blocking_.depth_parts; ++number) {
          micro_.finish_row(part(0), columns_.size, {.addend = part(number)});
        }
        const int64_t offset = c_batch_.offset(row / rows()) + c_rows_.offset(row % rows());
        micro_.finish_row(part(0), columns_.size, shifted(call.epilogue, bias_start(row / rows()), offset));
        std::copy_n(part(0), columns_.size, call.y + offset);
      }
    });
  }

  Walk a_batch_, b_batch_, c_batch_, a_rows_, c_rows_, a_depth_, b_depth_;
  Axis columns_;
  bool bias_per_batch_;
  Panels panels_;
  std::vector<DepthBlock> blocks_;
  Sizes segments_;
  Blocking blocking_;
  WeightAccess access_;
  bool packs_a_;
  Area<int64_t> a_offsets_, c_offsets_;
  Area<> a_block_, packing_, partial_sums_;
};

}  // namespace

Walk::Walk(const std::vector<Axis>& axes, int64_t Axis::* array) {
  LoopNest nest{{}, {{}}};
  for (const Axis& axis : axes) {
    nest.sizes.push_back(axis.size);
    nest.strides[0].push_back(axis.*array);
  }
  nest = nest.merged(1);
  sizes_ = std::move(nest.sizes);
  strides_ = std::move(nest.strides[0]);
  count_ = element_count(sizes_);
}

std::unique_ptr<Layer> plan_contraction(const Contraction& shape, const LayerOptions& options, const Machine& machine) {
  if (auto layer = plan_row_product(shape, options, machine)) return layer;
  return std::make_unique<Gemm>(shape, options, machine);
}

}  // namespace kiln::kernels
