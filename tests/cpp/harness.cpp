#include "harness.h"

#include <cmath>
#include <cstring>

#include "core/elements.h"
#include "engine/cpu/backend.h"
#include "engine/engine.h"
#include "ir/printer.h"
#include "ir/windows.h"
#include "reference/interpreter.h"

// clang-format off
namespace kiln::kernels::generic8 { Microkernels make_table(Extensions); }
namespace kiln::kernels::generic16 { Microkernels make_table(Extensions); }
// clang-format on

namespace kiln::testing {
namespace {

bool have_same_constants(const Graph& got, const Graph& expected) {
  return std::ranges::equal(got.nodes(), expected.nodes(), [](const Node& a, const Node& b) {
    if (a.op != Op::Constant) return true;
    const Tensor& value = a.attributes.tensor("value");
    return std::memcmp(value.bytes(), b.attributes.tensor("value").bytes(), value.byte_size()) == 0;
  });
}

}  // namespace

const std::vector<kernels::Microkernels>& all_instruction_sets() {
  static const std::vector<kernels::Microkernels> sets = [] {
    std::vector<kernels::Microkernels> found = kernels::supported_instruction_sets();
    for (const kernels::Microkernels& plain : kernels::find_instruction_sets(false)) {
      const auto is_same = [&](const kernels::Microkernels& set) {
        return set.copy_block == plain.copy_block &&
               set.matrix_kernels[1].multiply == plain.matrix_kernels[1].multiply &&
               set.matrix_kernel_count == plain.matrix_kernel_count;
      };
      if (std::ranges::none_of(found, is_same)) found.push_back(plain);
    }
#if defined(KILN_TEST_WIDE_VECTORS)
    found.insert(found.end(),
                 {kernels::generic8::make_table({true, true}), kernels::generic16::make_table({.byte_products = true}),
                  kernels::generic16::make_table({.byte_matrices = true, .bf16_matrices = true})});
#endif
    return found;
  }();
  return sets;
}

double relative_error(const Tensor& got, const Tensor& expected) {
  if (got.shape() != expected.shape() || got.dtype() != expected.dtype()) return HUGE_VAL;
  const std::vector<double> ours = elements_of<double>(got);
  const std::vector<double> theirs = elements_of<double>(expected);
  double difference = 0;
  double scale = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (!std::isfinite(ours[i]) || !std::isfinite(theirs[i])) {
      if (ours[i] != theirs[i] && !(std::isnan(ours[i]) && std::isnan(theirs[i]))) return HUGE_VAL;
      continue;
    }
    difference = std::max(difference, std::fabs(ours[i] - theirs[i]));
    scale = std::max(scale, std::fabs(theirs[i]));
  }
  return scale > 0 ? difference / scale : difference;
}

Attributes square_window(int64_t stride, int64_t pad, int64_t groups) {
  return attributes_of({{stride, stride}, {1, 1}, {pad, pad}, {pad, pad}}).with("groups", groups);
}

Sizes Case::shuffled_axes(int rank) {
  Sizes order = axis_range(0, rank);
  for (int i = rank - 1; i > 0; --i) std::swap(order[i], order[pick(0, i)]);
  return order;
}

Tensor Case::whole_numbers(const Sizes& shape, DType dtype) {
  Sizes values(element_count(shape));
  for (int64_t& value : values) value = pick(-3, 3);
  return tensor_of(dtype, shape, values);
}

Tensor Case::reals(const Sizes& shape, double spread) {
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = spread * static_cast<double>(pick(-1000000, 1000000)) * 1e-6;
  return tensor_of(DType::Float32, shape, values);
}

Value Case::input(const Tensor& value) {
  inputs_.push_back(value);
  return graph.add_input({value.dtype(), to_shape(value.shape())});
}

Value Case::scrambled_input(const Sizes& shape, DType dtype) {
  const Sizes order = shuffled_axes(static_cast<int>(shape.size()));
  Sizes stored;
  for (int64_t axis : order) stored.push_back(shape[axis]);
  return permute(input(whole_numbers(stored, dtype)), inverse_order(order));
}

Value Case::weights(const Sizes& shape, DType dtype) {
  return coin() ? constant(graph, whole_numbers(shape, dtype)) : scrambled_input(shape, dtype);
}

Value Case::with_epilogue(Value x, int axis) {
  if (coin()) x = x + spread(constant(graph, whole_numbers({x.size(axis).constant()})), axis, x.rank());
  if (coin()) {
    // Computed, so that the layer may write over it.
    Sizes stored = evaluate(x.shape(), {});
    Sizes order = axis_range(0, x.rank());
    std::rotate(stored.begin() + axis, stored.begin() + axis + 1, stored.end());
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
    x = x + permute(input(whole_numbers(stored)) * 2, inverse_order(order));
  }
  return coin() ? clamp(x, -20, 30) : x;
}

std::set<std::string> Case::expect_match(const std::vector<Value>& outputs, double tolerance, bool winograd) {
  graph.outputs.clear();
  for (const Value& output : outputs) graph.outputs.push_back(output.id());
  const Method method{"forward", graph, std::vector<std::string>(inputs_.size()),
                      std::vector<std::string>(outputs.size()), ""};
  std::map<std::string, Tensor> expected_state;
  for (const auto& [name, entry] : state) expected_state[name] = entry.value;
  Graph oracle = graph;
  for (size_t i = 0; i < oracles.size(); ++i) oracle.outputs[i] = oracles[i].id();
  const std::vector<Tensor> expected = reference::run(oracle, {}, inputs_, expected_state);
  std::set<std::string> kernels;
  for (const kernels::Microkernels& set : sets) {
    const int threads = static_cast<int>(pick({1, 2, 3, 5}));
    const engine::Engine engine(
        {{method}, state, {}},
        engine::cpu::make_backend({{&set, ThreadPool(threads)}, winograd, pick(0, 3) == 0, products, least_parts}));
    const engine::StateValues values = engine.adopt(state);
    std::vector<engine::StepTime> steps;
    const std::vector<Tensor> got = engine.run(0, inputs_, values, &steps);
    for (const engine::StepTime& step : steps) kernels.insert(step.kernel);
    const auto story = [&] {
      return message("{} on {} threads\n{}{}", set.name, threads, to_text(method), engine.describe_plan(0));
    };
    for (size_t i = 0; i < got.size(); ++i)
      EXPECT_LE(relative_error(got[i], expected[i]), tolerance) << "result " << i << ", " << story();
    EXPECT_TRUE(have_same_constants(engine.module().methods[0].graph, graph)) << story();
    for (const auto& [name, value] : expected_state) {
      EXPECT_LE(relative_error(engine.release(name, values), value), tolerance) << name << ", " << story();
    }
  }
  return kernels;
}

void Case::expect_kernel(const std::vector<Value>& outputs, const std::string& kernel, double tolerance) {
  const std::set<std::string> kernels = expect_match(outputs, tolerance);
  EXPECT_TRUE(kernels.contains(kernel));
  EXPECT_FALSE(kernels.contains("reference"));
}

}  // namespace kiln::testing
