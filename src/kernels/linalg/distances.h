#pragma once

#include "kernels/runtime/cpu_context.h"

// Distances between points. All arrays are dense.
namespace kiln::kernels {

struct DistanceShape {
  Norm norm;
  int64_t batch;
  int64_t rows;
  int64_t others;
  int64_t depth;
};

/// From [batch, rows, depth] and [batch, depth, others] to [batch, rows, others]. If it `is_condensed`, the two sets
/// are one, and only the pairs above the diagonal are stored.
void find_distances(const DistanceShape& shape, bool is_condensed, const float* rows, const float* others,
                    float* distances, const CpuContext& cpu);

/// The rows and their gradient are [batch, depth, rows], the others [batch, others, depth], and the factors and
/// distances [batch, others, rows].
void find_distance_gradient(const DistanceShape& shape, const float* rows, const float* others, const float* factors,
                            const float* distances, float* gradient, const CpuContext& cpu);

}  // namespace kiln::kernels
