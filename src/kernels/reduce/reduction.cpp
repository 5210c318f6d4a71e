#include "kernels/reduce/reduction.h"

#include <limits>

#include "core/elements.h"

namespace kiln::kernels {
namespace {

// A tile stays in L1. One of full strips has eight rows, which no stride can crowd out of a cache's set.
constexpr int64_t kTileNumbers = 4096;
constexpr int64_t kMaxStripLanes = 512;
// Positions within a part fit in 32 bits.
constexpr int64_t kMaxPartLength = int64_t{1} << 30;

bool finds_position(ReductionOp op) { return op >= ReductionOp::ArgMax; }

DType working_dtype(ReductionOp op, DType dtype) {
  if (op <= ReductionOp::Prod) return is_floating(dtype) ? DType::Float64 : DType::Int64;
  if (dtype == DType::Int32 || dtype == DType::Int64) return DType::Int64;
  return dtype == DType::Float64 ? dtype : DType::Float32;
}

template <class Number>
Number identity_of(ReductionOp op) {
  using Limits = std::numeric_limits<Number>;
  if (op <= ReductionOp::Prod) return op == ReductionOp::Sum ? 0 : 1;
  const bool is_largest = op == ReductionOp::Max || op == ReductionOp::ArgMax;
  if constexpr (Limits::has_infinity) return is_largest ? -Limits::infinity() : Limits::infinity();
  return is_largest ? Limits::min() : Limits::max();
}

}  // namespace

template <class Number>
class Reduction::Worker {
 public:
  Worker(const Reduction& plan, void* y, std::byte* scratch, int thread)
      : plan_(plan),
        lanes_(plan.lanes_),
        kernels_(kernels_for(plan.dtype_, *plan.cpu_.micro)),
        y_(static_cast<std::byte*>(y)),
        converted_(reinterpret_cast<Number*>(plan.converted_.in(scratch, thread))),
        totals_(reinterpret_cast<Number*>(plan.totals_.in(scratch, thread))),
        positions_(reinterpret_cast<Position*>(plan.positions_.in(scratch, thread))),
        part_totals_(reinterpret_cast<Number*>(plan.part_totals_.in(scratch))),
        part_positions_(plan.part_positions_.in(scratch)) {}

  void reduce_part(const std::byte* x, int64_t strip, int64_t part) const {
    const Range lanes = lanes_of(strip);
    const Range along = share(lanes_.length, plan_.parts_, part);
    start(lanes.size());
    for (int64_t k = along.begin; k < along.end; k += plan_.tile_length_) {
      const int64_t length = std::min(plan_.tile_length_, along.end - k);
      const std::byte* first =
          x + (lanes_.start_of(lanes.begin, lanes_.length) + k * lanes_.inner) * size_of(lanes_.dtype);
      reduce(plan_.has_rows() ? ReductionTile{first, lanes.size(), length, lanes_.length}
                              : ReductionTile{first, length, lanes.size(), lanes_.inner},
             k - along.begin);
    }
    if (plan_.parts_ == 1) return deliver(lanes, [&](int64_t i) { return positions_[i]; });
    for (int64_t i = 0; i < lanes.size(); ++i) {
      part_totals_[part * lanes_.count() + lanes.begin + i] = totals_[i];
      part_positions_[part * lanes_.count() + lanes.begin + i] = along.begin + positions_[i];
    }
  }

  void join_parts(int64_t strip) const {
    const Range lanes = lanes_of(strip);
    start(lanes.size());
    kernels_.reduce_columns[static_cast<int>(plan_.op_)](
        {part_totals_ + lanes.begin, plan_.parts_, lanes.size(), lanes_.count(), totals_, positions_});
    deliver(lanes, [&](int64_t i) { return part_positions_[positions_[i] * lanes_.count() + lanes.begin + i]; });
  }

 private:
  using Position = std::conditional_t<sizeof(Number) == 4, int32_t, int64_t>;

  Range lanes_of(int64_t strip) const {
    const int64_t across = divide_up(plan_.neighbours(), plan_.strip_lanes_);
    const int64_t first = strip % across * plan_.strip_lanes_;
    const int64_t before = strip / across * plan_.neighbours();
    return {before + first, before + std::min(first + plan_.strip_lanes_, plan_.neighbours())};
  }

  void start(int64_t count) const {
    std::fill_n(totals_, count, identity_of<Number>(plan_.op_));
    std::fill_n(positions_, count, 0);
  }

  void reduce(ReductionTile tile, int64_t first_position) const {
    if (lanes_.dtype != plan_.dtype_) {
      const int64_t runs = tile.stride == tile.columns ? 1 : tile.rows;
      for (int64_t run = 0; run < runs; ++run) {
        read_elements(lanes_.dtype, static_cast<const std::byte*>(tile.x) + run * tile.stride * size_of(lanes_.dtype),
                      1, tile.rows / runs * tile.columns, converted_ + run * tile.columns);
      }
      tile = {converted_, tile.rows, tile.columns, tile.columns};
    }
    (plan_.has_rows() ? kernels_.reduce_rows : kernels_.reduce_columns)[static_cast<int>(plan_.op_)](
        {tile.x, tile.rows, tile.columns, tile.stride, totals_, positions_, first_position});
  }

  template <class PositionOf>
  void deliver(Range lanes, PositionOf position_of) const {
    std::byte* to = y_ + lanes.begin * size_of(plan_.result_dtype_);
    if (!finds_position(plan_.op_)) return write_elements(totals_, lanes.size(), plan_.result_dtype_, to, 1);
    for (int64_t i = 0; i < lanes.size(); ++i) reinterpret_cast<int64_t*>(to)[i] = position_of(i);
  }

  const Reduction& plan_;
  const Lanes& lanes_;
  const NumberKernels& kernels_;
  std::byte* y_;
  Number* converted_;
  Number* totals_;
  Position* positions_;
  Number* part_totals_;
  int64_t* part_positions_;
};

Reduction::Reduction(ReductionOp op, const Lanes& lanes, DType result_dtype, const CpuContext& cpu)
    : op_(op), lanes_(lanes), result_dtype_(result_dtype), dtype_(working_dtype(op, lanes.dtype)), cpu_(cpu) {
  const int64_t most = has_rows() ? kTileNumbers / std::max<int64_t>(lanes.length, 1) : kMaxStripLanes;
  strip_lanes_ = std::clamp<int64_t>(std::min(most, neighbours()), 1, kMaxStripLanes);
  tile_length_ = kTileNumbers / strip_lanes_;
  strips_ = (has_rows() ? 1 : lanes.outer) * divide_up(neighbours(), strip_lanes_);
  const int64_t tasks = cpu.tasks_for(kMaxPartLength, lanes.elements() / 4);
  parts_ = std::max({std::min(tasks / std::max<int64_t>(strips_, 1), lanes.length / tile_length_),
                     divide_up(lanes.length, kMaxPartLength), int64_t{1}});
  converted_ = scratch_.add<int64_t>(dtype_ == lanes.dtype ? 0 : kTileNumbers, cpu.threads());
  totals_ = scratch_.add<int64_t>(strip_lanes_, cpu.threads());
  positions_ = scratch_.add<int64_t>(strip_lanes_, cpu.threads());
  part_totals_ = scratch_.add<int64_t>(parts_ > 1 ? parts_ * lanes.count() : 0);
  part_positions_ = scratch_.add<int64_t>(parts_ > 1 ? parts_ * lanes.count() : 0);
}

void Reduction::run(const void* x, void* y, std::byte* scratch) const {
  with_wide_type(dtype_, [&]<class Number>(Number) {
    const double cycles = lanes_.elements() / 4 + static_cast<double>(lanes_.count()) * (has_rows() ? 16 : 1);
    cpu_.split(strips_ * parts_, cycles, [&](Range range, int thread) {
      const Worker<Number> worker(*this, y, scratch, thread);
      for (int64_t item = range.begin; item < range.end; ++item)
        worker.reduce_part(static_cast<const std::byte*>(x), item / parts_, item % parts_);
    });
    for (int64_t strip = 0; parts_ > 1 && strip < strips_; ++strip)
      Worker<Number>(*this, y, scratch, 0).join_parts(strip);
  });
}

}  // namespace kiln::kernels
