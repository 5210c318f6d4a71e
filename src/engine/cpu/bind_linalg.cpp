// Fourier transforms, linear systems, products of small matrices, distances and box overlaps.
#include <cmath>

#include "engine/cpu/bind.h"
#include "ir/linalg.h"
#include "kernels/fft/fourier.h"
#include "kernels/linalg/distances.h"
#include "kernels/linalg/factorization.h"
#include "kernels/linalg/non_max_suppression.h"
#include "kernels/linalg/small_products.h"

namespace kiln::engine::cpu {
namespace {

Sizes batch_of(const Sizes& sizes) { return {sizes.begin(), sizes.end() - 2}; }
int64_t rows_of(const Array& array) { return *(array.shape.end() - 2); }

BoundKernel bind_fourier(const OperatorStep& step, const BindContext& context) {
  const size_t result = context.arrays.size() - 1;
  const Sizes& shape = context[0].shape;
  const int64_t axis = step.attributes.integer("axis");
  const kernels::FourierShape sizes{element_count({shape.begin(), shape.begin() + axis}),
                                    element_count({shape.begin() + axis + 1, shape.end()}),
                                    shape[axis],
                                    step.attributes.dim("size").evaluate(context.symbols),
                                    context[result].shape[axis + 1],
                                    step.attributes.integer("sign"),
                                    result == 1,
                                    step.attributes.flag("real")};
  const auto kernel = std::make_shared<const kernels::Fourier>(sizes, context.cpu());
  const auto size = static_cast<double>(sizes.size);
  return {"fft",
          [kernel, result](const KernelArguments& arguments) {
            kernel->run(arguments.at(0), arguments.at(result - 1), arguments.at(result), arguments.scratch);
          },
          kernel->scratch_bytes(), 5 * size * std::log2(size) * static_cast<double>(sizes.outer * sizes.inner)};
}

template <class Real>
BoundKernel bind_system(const OperatorStep& step, const BindContext& context) {
  using enum kernels::System;
  const size_t result = context.arrays.size() - 1;
  const Array& b = context[result - 1];
  kernels::System system = Cholesky;
  if (step.op == Op::Solve) {
    const std::string& triangle = step.attributes.text("triangle");
    system = triangle.empty() ? General : (triangle == "upper" ? Upper : Lower);
  }
  const kernels::Factorization<Real> kernel(
      {system, batch_of(b.shape), rows_of(b), system == Cholesky ? 0 : b.shape.back(), context[0].strides, b.strides,
       kLeastPivot},
      context.cpu());
  return {system == Cholesky ? "cholesky" : "solve",
          [kernel, result](const KernelArguments& arguments) {
            kernel.run(arguments.at<Real>(0), arguments.at<Real>(result - 1), arguments.at<Real>(result),
                       arguments.scratch);
          },
          kernel.scratch_bytes(), kernel.flops()};
}

BoundKernel bind_small_products(const OperatorStep& /*step*/, const BindContext& context) {
  const Array& a = context[0];
  const Array& b = context[1];
  const Array& c = context[2];
  const auto is_by_rows = [](const Array& x) { return x.strides.back() == 1 || x.shape.back() == 1; };
  const kernels::SmallProducts kernel(
      {{batch_of(c.shape), {batch_of(a.strides), batch_of(b.strides), batch_of(c.strides)}},
       rows_of(a),
       rows_of(b),
       c.shape.back(),
       is_by_rows(a),
       is_by_rows(b)},
      context.cpu());
  return {"small_products",
          [kernel](const KernelArguments& arguments) {
            kernel.run(arguments.at(0), arguments.at(1), arguments.at(2), arguments.scratch);
          },
          kernel.scratch_bytes(), 2.0 * static_cast<double>(c.size() * rows_of(b))};
}

BoundKernel bind_distances(const OperatorStep& step, const BindContext& context) {
  using enum kernels::Norm;
  const double power = step.attributes.real("p");
  const kernels::DistanceShape shape{power == 1 ? One : (power == 2 ? Two : Infinity),
                                     element_count(batch_of(context[0].shape)), rows_of(context[0]),
                                     rows_of(context[1]), context[0].shape.back()};
  const bool is_gradient = step.op == Op::DistancesGrad;
  const auto run = [=, is_condensed = context[2].shape.size() == 1,
                    cpu = context.cpu()](const KernelArguments& arguments) {
    is_gradient ? find_distance_gradient(shape, arguments.at(0), arguments.at(1), arguments.at(2), arguments.at(3),
                                         arguments.at(4), cpu)
                : find_distances(shape, is_condensed, arguments.at(0), arguments.at(1), arguments.at(2), cpu);
  };
  return {"distances", run, 0, 3.0 * static_cast<double>(context[2].size()) * static_cast<double>(shape.depth)};
}

BoundKernel bind_non_max_suppression(const OperatorStep& step, const BindContext& context) {
  const int64_t count = context[1].size();
  return {
      "non_max_suppression",
      [count, threshold = step.attributes.real("threshold"), cpu = context.cpu()](const KernelArguments& arguments) {
        kernels::non_max_suppression(arguments.at(0), count, threshold, arguments.at<uint8_t>(1),
                                     reinterpret_cast<float*>(arguments.scratch), cpu);
      },
      round_up(5 * count * kernels::kFloatBytes, kCacheLine)};
}

}  // namespace

Binder linalg_binder(Op op, DType dtype) {
  if ((op == Op::Solve || op == Op::Cholesky) && dtype == DType::Float64) return bind_system<double>;
  if (dtype != DType::Float32) return nullptr;
  switch (op) {
    case Op::Fourier: return bind_fourier;
    case Op::Solve:
    case Op::Cholesky: return bind_system<float>;
    case Op::MatMul: return bind_small_products;
    case Op::Distances:
    case Op::DistancesGrad: return bind_distances;
    case Op::NonMaxSuppression: return bind_non_max_suppression;
    default: return nullptr;
  }
}

}  // namespace kiln::engine::cpu
