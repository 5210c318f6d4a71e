// A product and the loop after it, a band of rows at a time, so that the product is never stored whole.
#include <algorithm>
#include <array>

#include "engine/cpu/bind.h"

namespace kiln::engine::cpu {
namespace {

// The product's two operands come first among the joined step's arrays, and then the loop's.
constexpr size_t kProductReads = 2;

// Both steps bound to one band of rows, on one thread.
struct Band {
  BoundKernel product;
  BoundKernel loop;
};

class BandedUpdate {
 public:
  BandedUpdate(const Step& product, const Step& loop, size_t gradient, const BindContext& context)
      : cpu_(context.cpu()), gradient_(gradient) {
    const Sizes& shape = context.arrays.back().shape;
    rows_ = shape[0];
    // Each band packs the right-hand side again, which rows enough must pay for.
    band_rows_ = std::min(std::max({kernels::l2_floats() / 4 / shape[1], context[0].shape[1], int64_t{6}}),
                          divide_up(rows_, cpu_.threads()));
    for (const Array& array : context.arrays) row_bytes_.push_back(array.strides[0] * size_of(array.dtype));
    row_bytes_[1] = 0;
    bands_ = {bind(product, loop, context, band_rows_), bind(product, loop, context, (rows_ - 1) % band_rows_ + 1)};
    int64_t most = 0;
    for (const Band& band : bands_) most = std::max({most, band.product.scratch_bytes, band.loop.scratch_bytes});
    values_ = scratch_.add(band_rows_ * shape[1], cpu_.threads());
    inner_scratch_ = scratch_.add<std::byte>(most, cpu_.threads());
  }

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  std::string kernel() const { return bands_[0].product.name + "_in_bands"; }

  void run(const KernelArguments& arguments) const {
    const int64_t count = divide_up(rows_, band_rows_);
    cpu_.pool.run(count, [&](int64_t number, int thread) {
      const auto moved = [&](size_t index) {
        return arguments.at<std::byte>(index) + number * band_rows_ * row_bytes_[index];
      };
      const std::array<void*, 3> product{moved(0), moved(1), values_.in(arguments.scratch, thread)};
      std::array<void*, kMaxBandedArrays> loop{};
      for (size_t i = kProductReads, to = 0; i < row_bytes_.size(); ++to)
        loop[to] = to == gradient_ ? product[2] : moved(i++);
      const Band& band = bands_[number + 1 == count ? 1 : 0];
      band.product.run({product.data(), inner_scratch_.in(arguments.scratch, thread)});
      band.loop.run({loop.data(), inner_scratch_.in(arguments.scratch, thread)});
    });
  }

 private:
  Band bind(const Step& product, const Step& loop, const BindContext& context, int64_t rows) const {
    Settings alone = context.settings;
    alone.cpu.pool = ThreadPool(1);
    std::vector<Array> arrays(context.arrays.begin(), context.arrays.end());
    for (size_t i = 0; i < arrays.size(); ++i) arrays[i].shape[0] = i == 1 ? arrays[i].shape[0] : rows;
    const Array gradient{DType::Float32, 0, arrays.back().shape, {arrays.back().shape[1], 1}};
    std::vector product_arrays{arrays[0], arrays[1], gradient};
    product_arrays[1].constant = -1;  // each band reads it where it lies
    arrays.erase(arrays.begin(), arrays.begin() + kProductReads);
    arrays.insert(arrays.begin() + static_cast<int64_t>(gradient_), gradient);
    return {cpu::bind(product, {product_arrays, context.symbols, alone, context.weights, context.is_packed}),
            cpu::bind(loop, {arrays, context.symbols, alone, context.weights, context.is_packed})};
  }

  kernels::CpuContext cpu_;
  size_t gradient_;
  int64_t rows_;
  int64_t band_rows_;
  Sizes row_bytes_;
  std::array<Band, 2> bands_;
  kernels::ScratchPlan scratch_;
  kernels::Area<> values_;
  kernels::Area<std::byte> inner_scratch_;
};

}  // namespace

BoundKernel bind(const BandedStep& step, const BindContext& context) {
  auto update = std::make_shared<BandedUpdate>(step.parts[0], step.parts[1], step.product, context);
  return {update->kernel(), [update](const KernelArguments& arguments) { update->run(arguments); },
          update->scratch_bytes(),
          2.0 * static_cast<double>(context.arrays.back().size()) * static_cast<double>(context[0].shape[1])};
}

}  // namespace kiln::engine::cpu
