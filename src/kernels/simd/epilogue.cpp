// An epilogue as a pass of its own.
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

void finish_scaled_row(const float* x, float factor, float* y, int64_t columns, const Epilogue& request) {
  const Epilogue epilogue = request;
  for_each_vector(columns, [&](int64_t i, Part part) {
    Vec sum[] = {part.load(x + i) * factor};
    Finish(epilogue, i, part).store(sum, 1, y, i, 0);
  });
  if (runs_after_store(epilogue.activation)) activate(epilogue.activation, {y, columns}, 1, columns);
}

void finish_row(float* y, int64_t columns, const Epilogue& epilogue) { finish_scaled_row(y, 1, y, columns, epilogue); }

void scale_rows(Rows<float> block, int64_t rows, int64_t columns, const float* factors) {
  for (int64_t row = 0; row < rows; ++row) {
    float* values = row_at(block, row);
    const float factor = factors[row];
    for_each_vector(columns, [&](int64_t i, Part part) { part.store(values + i, part.load(values + i) * factor); });
  }
}

template <bool kAreIntegers>
[[gnu::flatten]] void store_sums_of(const PanelProduct& product, Range rows, Range columns, Rows<const float> sums) {
  const Epilogue epilogue = product.epilogue;
  const Rows<float> c = product.c;
  const bool accumulates = product.accumulate;
  const bool clamps = epilogue.activation == Activation::Clamp;
  for_each_part(columns.end - columns.begin, [&](int64_t i, Part part) {
    const int64_t column = columns.begin + i;
    const Vec factor = epilogue.scale * (epilogue.scales != nullptr ? part.load(epilogue.scales + column) : splat(1));
    const Vec bias = epilogue.bias != nullptr ? part.load(epilogue.bias + column) : -Vec{};
    const Ints compensation = kAreIntegers ? first_sums<Ints>(product, column) : Ints{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* to = row_at(c, row) + column;
      Vec sum = load(row_at(sums, row - rows.begin) + i);
      if (kAreIntegers) sum = __builtin_convertvector(wrapping_sum(bits_of(sum), compensation), Vec);
      sum = sum * factor + bias;
      if (accumulates) sum += part.load(to);
      if (epilogue.addend != nullptr) sum += part.load(epilogue.addend + (to - c.first));
      part.store(to, clamps ? clamp(sum, splat(epilogue.min), splat(epilogue.max)) : sum);
    }
  });
}

template <Vec kFunction(Vec)>
[[gnu::flatten]] void map_in_place(Rows<float> values, int64_t rows, int64_t columns) {
  if (values.offsets == nullptr && values.stride == columns) {
    columns *= rows;
    rows = 1;
  }
  // A narrow tile's rows are too short to pay for a loop each.
  const bool is_narrow = columns == 2 * int64_t{kLanes} && values.offsets == nullptr;
  for (float* first = values.first; is_narrow && rows > 0; --rows, first += values.stride) {
    const Vec left = kFunction(load(first));
    const Vec right = kFunction(load(first + kLanes));
    store(first, left);
    store(first + kLanes, right);
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* first = row_at(values, row);
    for_each_vector(columns, [&](int64_t i, Part part) { part.store(first + i, kFunction(part.load(first + i))); });
  }
}

}  // namespace

void activate(Activation activation, Rows<float> values, int64_t rows, int64_t columns) {
  switch (activation) {
    case Activation::Sigmoid: return map_in_place<sigmoid>(values, rows, columns);
    case Activation::Silu:
#if defined(KILN_AVX512)
      // AMD's divider is fast, and works beside the FMA pipes.
      if (__builtin_cpu_is("amd")) return map_in_place<silu_by_division>(values, rows, columns);
#endif
      return map_in_place<silu>(values, rows, columns);
    case Activation::Gelu: return map_in_place<gelu>(values, rows, columns);
    case Activation::GeluTanh: return map_in_place<gelu_tanh>(values, rows, columns);
    case Activation::HardSwish: return map_in_place<hardswish>(values, rows, columns);
    default: return;
  }
}

void store_sums(const PanelProduct& product, Range rows, Range columns, Rows<const float> sums, bool are_integers) {
  (are_integers ? store_sums_of<true> : store_sums_of<false>)(product, rows, columns, sums);
  if (!runs_after_store(product.epilogue.activation)) return;
  const Rows<float>& c = product.c;
  activate(product.epilogue.activation,
           c.offsets != nullptr ? Rows<float>{c.first + columns.begin, 0, c.offsets + rows.begin}
                                : Rows<float>{c.first + rows.begin * c.stride + columns.begin, c.stride},
           rows.end - rows.begin, columns.end - columns.begin);
}

void add_epilogue_kernels(Microkernels& table) {
  table.finish_row = finish_row;
  table.finish_scaled_row = finish_scaled_row;
  table.scale_rows = scale_rows;
}

}  // namespace kiln::kernels::KILN_ISA
