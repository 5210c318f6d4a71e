#include <cmath>
#include <numeric>
#include <utility>

#include "core/random.h"
#include "reference/operators.h"

namespace kiln::reference {
namespace {

// Fills the result from the first operand, read at these strides.
void read_view(const Call& call, int64_t offset, const Sizes& strides) {
  const int64_t width = size_of(call.result.dtype());
  copy_strided(width, call.result.shape(), call[0].bytes() + offset * width, strides, call.result.bytes(),
               row_major_strides(call.result.shape()));
}

void write_part(const Tensor& result, const Tensor& part, int64_t offset, const Sizes& strides) {
  if (part.size() == 0) return;
  const int64_t width = size_of(result.dtype());
  copy_strided(width, part.shape(), part.bytes(), row_major_strides(part.shape()), result.bytes() + offset * width,
               strides);
}

// Turns `strides` into those of a slice, and returns its offset.
int64_t apply_slice(const Call& call, Sizes& strides) {
  const int64_t offset = call.attributes.dim("start").constant() * strides[call.axis()];
  strides[call.axis()] *= call.attributes.integer("step");
  return offset;
}

void concat(const Call& call) {
  const Sizes strides = row_major_strides(call.result.shape());
  int64_t start = 0;
  for (const Tensor& part : call.operands) {
    write_part(call.result, part, start * strides[call.axis()], strides);
    start += part.shape()[call.axis()];
  }
}

void pad(const Call& call) {
  const Sizes strides = row_major_strides(call.result.shape());
  const Sizes before = evaluate(call.attributes.dims("before"), {});
  copy_run(size_of(call.result.dtype()), call.result.size(), call[1].bytes(), 0, call.result.bytes(), 1);
  write_part(call.result, call[0], std::inner_product(before.begin(), before.end(), strides.begin(), int64_t{0}),
             strides);
}

int64_t checked(int64_t index, int64_t size, bool wraps = false, std::string_view what = "index") {
  require<InputError>(index >= (wraps ? -size : 0) && index < size,
                      "The {} {} is out of range: it must be from {} to {}", what, index, wraps ? -size : 0, size - 1);
  return index < 0 ? index + size : index;
}

// For each element that is taken or put, its offset in the first operand.
Sizes addressed_offsets(const Call& call, const Sizes& shape) {
  Sizes strides = row_major_strides(call[0].shape());
  const int64_t stride = std::exchange(strides[call.axis()], 0);
  Sizes index_strides = row_major_strides(shape);
  if (call.op == Op::Take || call.op == Op::Put) {
    index_strides.assign(shape.size(), 0);
    index_strides[call.axis()] = 1;
  }
  Sizes offsets = all_offsets(shape, strides);
  const Sizes places = all_offsets(shape, index_strides);
  const int64_t size = call[0].shape()[call.axis()];
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] += checked(call[1].data<int64_t>()[places[i]], size) * stride;
  return offsets;
}

template <class Number>
void store_indexed(const Call& call) {
  std::vector<Number> result = elements_of<Number>(call[0]);
  const std::vector<Number> values = elements_of<Number>(call[2]);
  const Sizes offsets = addressed_offsets(call, call[2].shape());
  const bool accumulate = call.attributes.flag("accumulate");
  const std::string reduction = call.op == Op::ScatterReduce ? call.attributes.text("reduction") : "";
  const auto combined = [&](Number old, Number value) {
    if (reduction.empty()) return accumulate ? plus(old, value) : value;
    if (reduction == "prod") return times(old, value);
    return std::isnan(value) || (reduction == "max" ? value > old : value < old) ? value : old;
  };
  for (size_t i = 0; i < offsets.size(); ++i) result[offsets[i]] = combined(result[offsets[i]], values[i]);
  call.store(result);
}

}  // namespace

void source(const Call& call) {
  const Tensor& result = call.result;
  if (call.op == Op::Iota) {
    std::iota(result.data<int64_t>(), result.data<int64_t>() + result.size(), int64_t{0});
  } else if (call.op == Op::Random) {
    const RandomStream stream(call[0].data<int64_t>()[0], call[0].data<int64_t>()[1],
                              call.attributes.integer("stream"));
    for (int64_t i = 0; i < result.size(); ++i) result.data<float>()[i] = stream.uniform(i);
  } else if (result.dtype() == DType::Float64) {
    *result.data<double>() = call.attributes.dim("value").evaluate_real({});
  } else {
    *result.data<int64_t>() = call.attributes.dim("value").constant();
  }
}

void movement(const Call& call) {
  Sizes strides = row_major_strides(call[0].shape());
  switch (call.op) {
    case Op::Permute: {
      Sizes permuted;
      for (int64_t axis : call.attributes.integers("order")) permuted.push_back(strides[axis]);
      return read_view(call, 0, permuted);
    }
    case Op::Broadcast: return read_view(call, 0, broadcast_strides(call[0].shape(), call.result.rank()));
    case Op::Slice: return read_view(call, apply_slice(call, strides), strides);
    case Op::UpdateSlice:
      read_view(call, 0, strides);
      return write_part(call.result, call[1], apply_slice(call, strides), strides);
    case Op::Flip:
      strides[call.axis()] *= -1;
      return read_view(call, (1 - call[0].shape()[call.axis()]) * strides[call.axis()], strides);
    case Op::Concat: return concat(call);
    case Op::Pad: return pad(call);
    default: fail<UnsupportedError>("The reference interpreter has no operator {}.", call.op);
  }
}

void indexing(const Call& call) {
  const Tensor& result = call.result;
  if (call.op == Op::CheckIndex) {
    const int64_t size = call.attributes.dim("size").constant();
    const bool wraps = call.attributes.flag("wraps");
    const std::string& what = call.attributes.text("what");
    const bool verbatim = call.attributes.flag("verbatim");
    for (int64_t i = 0; i < result.size(); ++i) {
      require<InputError>(!verbatim || call[0].data<int64_t>()[i] == 0, "{}", what);
      result.data<int64_t>()[i] = checked(call[0].data<int64_t>()[i], size, wraps, what);
    }
  } else if (call.op == Op::Take || call.op == Op::Gather) {
    const int64_t width = size_of(result.dtype());
    const Sizes offsets = addressed_offsets(call, result.shape());
    for (int64_t i = 0; i < result.size(); ++i) {
      copy_run(width, 1, call[0].bytes() + offsets[i] * width, 0, result.bytes() + i * width, 0);
    }
  } else {
    with_number_type(result.dtype(), [&]<class Number>(Number) { store_indexed<Number>(call); });
  }
}

}  // namespace kiln::reference
