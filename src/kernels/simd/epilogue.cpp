// An epilogue as a pass of its own.
#include "kernels/simd/functions.h"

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

}  // namespace

void add_epilogue_kernels(Microkernels& table) {
  table.finish_row = finish_row;
  table.finish_scaled_row = finish_scaled_row;
  table.scale_rows = scale_rows;
}

}  // namespace kiln::kernels::KILN_ISA
