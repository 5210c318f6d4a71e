#pragma once

#include "kernels/runtime/microkernels.h"

// Each file in this folder fills its own part of the table.
namespace kiln::kernels::KILN_ISA {

void add_matrix_kernels(Microkernels& table);
void add_pair_kernels(Microkernels& table, Extensions extensions);
void add_byte_kernels(Microkernels& table, Extensions extensions);
void add_bf16_kernels(Microkernels& table, Extensions extensions);
void add_dynamic_kernels(Microkernels& table, Extensions extensions);
void add_amx_kernels(Microkernels& table, Extensions extensions);
void add_mmla_kernels(Microkernels& table, Extensions extensions);
void add_wide_kernels(Microkernels& table);
void add_cell_kernels(Microkernels& table);
void add_conversion_kernels(Microkernels& table);
void add_copy_kernels(Microkernels& table);
void add_lookup_kernels(Microkernels& table);
void add_sampling_kernels(Microkernels& table);
void add_fourier_kernels(Microkernels& table);
void add_linalg_kernels(Microkernels& table);
void add_gemv_kernels(Microkernels& table);
void add_epilogue_kernels(Microkernels& table);
void add_magnitude_kernels(Microkernels& table);
void add_winograd_kernels(Microkernels& table);
void add_depthwise_kernels(Microkernels& table);
void add_pooling_kernels(Microkernels& table);
void add_depthwise_gradient_kernels(Microkernels& table);
void add_pointwise_kernels(Microkernels& table);
void add_map_kernels(Microkernels& table);
void add_reduction_kernels(Microkernels& table);
void add_planar_pooling_kernels(Microkernels& table);
void add_sum_kernels(Microkernels& table);
void add_softmax_kernels(Microkernels& table);
void add_norm_kernels(Microkernels& table);

}  // namespace kiln::kernels::KILN_ISA
