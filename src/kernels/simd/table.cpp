#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

#define KILN_QUOTE(name) #name
#define KILN_NAME_OF(name) KILN_QUOTE(name)

namespace kiln::kernels::KILN_ISA {

Microkernels make_table(Extensions extensions) {
  Microkernels table{};
  table.name = KILN_NAME_OF(KILN_ISA);
  table.lanes = kLanes;
  add_matrix_kernels(table);
  add_pair_kernels(table, extensions);
  add_byte_kernels(table, extensions);
  add_bf16_kernels(table, extensions);
  add_amx_kernels(table, extensions);
  add_mmla_kernels(table, extensions);
  add_dynamic_kernels(table, extensions);
  add_wide_kernels(table);
  add_cell_kernels(table);
  add_conversion_kernels(table);
  add_copy_kernels(table);
  add_lookup_kernels(table);
  add_sampling_kernels(table);
  add_fourier_kernels(table);
  add_linalg_kernels(table);
  add_gemv_kernels(table);
  add_epilogue_kernels(table);
  add_magnitude_kernels(table);
  add_winograd_kernels(table);
  add_depthwise_kernels(table);
  add_pooling_kernels(table);
  add_depthwise_gradient_kernels(table);
  add_pointwise_kernels(table);
  add_map_kernels(table);
  add_reduction_kernels(table);
  add_planar_pooling_kernels(table);
  add_sum_kernels(table);
  add_softmax_kernels(table);
  add_norm_kernels(table);
  return table;
}

}  // namespace kiln::kernels::KILN_ISA
