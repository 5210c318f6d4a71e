#include "kernels/gemm/wide_gemm.h"

namespace kiln::kernels {
namespace {

// A tile's rows stay in L1, and the panels in L2.
constexpr int64_t kWideBlockDepth = 256;
constexpr int64_t kBlockColumns = 64;

}  // namespace

WideGemm::WideGemm(const Contraction& shape, bool are_integers, const CpuContext& cpu)
    : cpu_(cpu),
      are_integers_(are_integers),
      packs_a_(Walk(shape.rows, &Axis::a).count() < shape.columns.size),
      streamed_{{shape.batch, &Axis::a}, {shape.rows, &Axis::a}, {shape.depth, &Axis::a}, {shape.rows, &Axis::c}},
      packed_{{shape.batch, &Axis::b},
              {{shape.columns}, &Axis::b},
              {shape.depth, &Axis::b},
              {{{.size = shape.columns.size, .c = 1}}, &Axis::c}},
      c_batch_(shape.batch, &Axis::c),
      panels_(scratch_.add<std::byte>(kWideBlockDepth * kBlockColumns * int64_t{sizeof(double)}, cpu.threads())) {
  if (packs_a_) std::swap(streamed_, packed_);
  column_blocks_ = divide_up(packed_.lines.count(), kBlockColumns);
  const int64_t blocks = c_batch_.count() * column_blocks_;
  const bool deals_evenly = blocks % cpu.threads() == 0 || blocks > 8 * int64_t{cpu.threads()};
  row_blocks_ = deals_evenly ? 1 : std::min<int64_t>(cpu.threads(), divide_up(streamed_.lines.count(), kWideTileRows));
}

template <class Number>
void WideGemm::run_task(const Number* streamed, const Number* packed, Number* c, int64_t task, std::byte* scratch,
                        int thread) const {
  const int64_t entry = task / row_blocks_ / column_blocks_;
  const int64_t first_column = task / row_blocks_ % column_blocks_ * kBlockColumns;
  const Range columns{first_column, std::min(first_column + kBlockColumns, packed_.lines.count())};
  const Range rows = share(streamed_.lines.count(), row_blocks_, task % row_blocks_);
  const int64_t width = cpu_.micro->lanes;
  streamed += streamed_.batch.offset(entry);
  packed += packed_.batch.offset(entry);
  c += c_batch_.offset(entry);
  int64_t sources[kBlockColumns];
  int64_t places[kBlockColumns];
  packed_.lines.list(columns, sources);
  packed_.result.list(columns, places);
  auto* panels = reinterpret_cast<Number*>(panels_.in(scratch, thread));
  for (int64_t first = 0; first == 0 || first < packed_.depth.count(); first += kWideBlockDepth) {
    const int64_t depth = std::min(kWideBlockDepth, packed_.depth.count() - first);
    int64_t depths[kWideBlockDepth];
    if (depth > 0) packed_.depth.list({first, first + depth}, depths);
    for (int64_t column = 0; column < columns.size(); column += width) {
      const int64_t count = std::min(width, columns.size() - column);
      Number* to = panels + column * depth;
      if (count < width) std::fill_n(to, depth * width, 0);
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t i = 0; i < count; ++i) to[k * width + i] = packed[sources[column + i] + depths[k]];
      }
    }
    if (depth > 0) streamed_.depth.list({first, first + depth}, depths);
    for (int64_t row = rows.begin; row < rows.end; row += kWideTileRows) {
      const Range tile{row, std::min(row + kWideTileRows, rows.end)};
      int64_t starts[kWideTileRows] = {};
      int64_t results[kWideTileRows];
      streamed_.lines.list(tile, starts);
      streamed_.result.list(tile, results);
      for (int64_t column = 0; column < columns.size(); column += width) {
        alignas(kCacheLine) Number sums[kWideTileRows * kMaxLanes];
        (are_integers_ ? cpu_.micro->multiply_integers : cpu_.micro->multiply_doubles)(
            {streamed, starts, depths, depth, panels + column * depth, sums});
        for (int64_t j = 0; j < std::min(width, columns.size() - column); ++j) {
          for (int64_t i = 0; i < tile.size(); ++i) {
            Number& total = c[results[i] + places[column + j]];
            total = first == 0 ? sums[i * width + j] : total + sums[i * width + j];
          }
        }
      }
    }
  }
}

void WideGemm::run(const void* a, const void* b, void* c, std::byte* scratch) const {
  if (packs_a_) std::swap(a, b);
  const double products = static_cast<double>(c_batch_.count() * streamed_.lines.count()) *
                          static_cast<double>(round_up(packed_.lines.count(), cpu_.micro->lanes)) *
                          static_cast<double>(packed_.depth.count() + kMaxLanes);
  cpu_.split(
      c_batch_.count() * column_blocks_ * row_blocks_, products / cpu_.micro->lanes, [&](Range tasks, int thread) {
        const auto run_all = [&]<class Number>(Number* result) {
          for (int64_t task = tasks.begin; task < tasks.end; ++task)
            run_task(static_cast<const Number*>(a), static_cast<const Number*>(b), result, task, scratch, thread);
        };
        are_integers_ ? run_all(static_cast<uint64_t*>(c)) : run_all(static_cast<double*>(c));
      });
}

}  // namespace kiln::kernels
