#include "engine/fused_updates.h"

#include <algorithm>
#include <array>

#include "engine/views.h"

namespace kiln::engine {
namespace {

// The product's two operands come first among the joined step's arrays, and then the loop's.
constexpr size_t kProductReads = 2;
constexpr size_t kMaxLoopArrays = 32;
// A gradient smaller than this stays in cache anyway.
constexpr int64_t kMinElements = int64_t{1} << 19;

// Both steps bound to one band of rows, on one thread.
struct Band {
  Launch product;
  Launch loop;
};

class BandedUpdate {
 public:
  BandedUpdate(const Step& product, const Step& loop, size_t gradient, const Site& site)
      : machine_(site.machine()), gradient_(gradient) {
    const Sizes& shape = site.arrays.back().shape;
    rows_ = shape[0];
    // Each band packs the right-hand side again, which rows enough must pay for.
    band_rows_ = std::min(std::max({kernels::l2_floats() / 4 / shape[1], site[0].shape[1], int64_t{6}}),
                          divide_up(rows_, machine_.threads()));
    for (const Array& array : site.arrays) row_bytes_.push_back(array.strides[0] * size_of(array.dtype));
    row_bytes_[1] = 0;
    bands_ = {bind(product, loop, site, band_rows_), bind(product, loop, site, (rows_ - 1) % band_rows_ + 1)};
    int64_t most = 0;
    for (const Band& band : bands_) most = std::max({most, band.product.scratch_bytes, band.loop.scratch_bytes});
    values_ = scratch_.add(band_rows_ * shape[1], machine_.threads());
    inner_scratch_ = scratch_.add<std::byte>(most, machine_.threads());
  }

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  std::string kernel() const { return bands_[0].product.kernel + "_in_bands"; }

  void run(const Frame& frame) const {
    const int64_t count = divide_up(rows_, band_rows_);
    machine_.pool.run(count, [&](int64_t number, int slot) {
      const auto moved = [&](size_t index) {
        return frame.at<std::byte>(index) + number * band_rows_ * row_bytes_[index];
      };
      const std::array<void*, 3> product{moved(0), moved(1), values_.in(frame.scratch, slot)};
      std::array<void*, kMaxLoopArrays> loop{};
      for (size_t i = kProductReads, to = 0; i < row_bytes_.size(); ++to)
        loop[to] = to == gradient_ ? product[2] : moved(i++);
      const Band& band = bands_[number + 1 == count ? 1 : 0];
      band.product.run({product.data(), inner_scratch_.in(frame.scratch, slot)});
      band.loop.run({loop.data(), inner_scratch_.in(frame.scratch, slot)});
    });
  }

 private:
  Band bind(const Step& product, const Step& loop, const Site& site, int64_t rows) const {
    Settings alone = site.settings;
    alone.machine.pool = ThreadPool(1);
    std::vector<Array> arrays(site.arrays.begin(), site.arrays.end());
    for (size_t i = 0; i < arrays.size(); ++i) arrays[i].shape[0] = i == 1 ? arrays[i].shape[0] : rows;
    const Array gradient{DType::Float32, 0, arrays.back().shape, {arrays.back().shape[1], 1}, nullptr};
    const std::vector product_arrays{arrays[0], arrays[1], gradient};
    arrays.erase(arrays.begin(), arrays.begin() + kProductReads);
    arrays.insert(arrays.begin() + static_cast<int64_t>(gradient_), gradient);
    return {product.bind({product_arrays, site.symbols, alone, site.packings}),
            loop.bind({arrays, site.symbols, alone, site.packings})};
  }

  kernels::Machine machine_;
  size_t gradient_;
  int64_t rows_;
  int64_t band_rows_;
  Sizes row_bytes_;
  std::array<Band, 2> bands_;
  kernels::ScratchPlan scratch_;
  kernels::Area<> values_;
  kernels::Area<std::byte> inner_scratch_;
};

// Where the loop reads the product, if the two may be joined.
std::optional<size_t> joining_read(const Plan& plan, const Step& product, const Step& loop,
                                   const std::vector<int>& reads) {
  if (product.form != StepForm::Product || loop.form != StepForm::Elementwise) return std::nullopt;
  const View& result = product.writes[0];
  const auto in_state = [&](const View& view) { return plan.buffers[view.buffer].storage == Storage::State; };
  const auto read = std::ranges::find(loop.reads, result.buffer, &View::buffer);
  const bool fits =
      result.shape.size() == 2 && is_static(result.shape) && kiln::product(result.shape).constant() >= kMinElements &&
      plan.buffers[result.buffer].storage == Storage::Arena && reads[result.buffer] == 1 && read != loop.reads.end() &&
      same_layout(*read, result) && is_dense(result, {0, 1}) && std::ranges::all_of(loop.writes, in_state) &&
      std::ranges::none_of(product.reads, in_state) && loop.reads.size() + loop.writes.size() <= kMaxLoopArrays;
  return fits ? std::optional<size_t>(read - loop.reads.begin()) : std::nullopt;
}

Step joined(const Step& product, const Step& loop, size_t gradient) {
  Step step{product.operators + "+" + loop.operators, product.origin, product.reads, loop.writes};
  for (size_t i = 0; i < loop.reads.size(); ++i) {
    if (i != gradient) step.reads.push_back(loop.reads[i]);
  }
  step.bind = [product, loop, gradient](const Site& site) {
    auto update = std::make_shared<BandedUpdate>(product, loop, gradient, site);
    return Launch{update->kernel(), [update](const Frame& frame) { update->run(frame); }, update->scratch_bytes(),
                  2.0 * static_cast<double>(site.arrays.back().size()) * static_cast<double>(site[0].shape[1])};
  };
  return step;
}

}  // namespace

void fuse_updates(Plan& plan) {
  std::vector<int> reads(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const View& view : step.reads) ++reads[view.buffer];
  }
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    if (const auto gradient = steps.empty() ? std::nullopt : joining_read(plan, steps.back(), step, reads)) {
      steps.back() = joined(steps.back(), step, *gradient);
    } else {
      steps.push_back(std::move(step));
    }
  }
  plan.steps = std::move(steps);
}

}  // namespace kiln::engine
