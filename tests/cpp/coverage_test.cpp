// Every operator in the table has a kernel for float32, each integer dtype and truth values, and all but one for
// float64.
#include "core/elements.h"
#include "harness.h"
#include "ir/windows.h"

namespace kiln::testing {
namespace {

constexpr Op kOperators[] = {
#define KILN_OP(op, ...) Op::op,
#include "ir/op_table.h"
#undef KILN_OP
};

constexpr DType kEveryDType[] = {DType::Bool,  DType::UInt8, DType::Int8,    DType::Int16,
                                 DType::Int32, DType::Int64, DType::Float32, DType::Float64};

// Makes a node of any operator, by trying operands and attributes until its shape rule takes them.
class Sampler {
 public:
  Sampler(Case& test, DType dtype) : test_(test), dtype_(dtype) {}

  std::vector<Value> samples_of(Op op) {
    std::vector<Value> samples;
    if (op == Op::Cast) {
      for (DType to : kEveryDType) samples.push_back(convert(data({2, 3, 4, 20}), to));
      return samples;
    }
    static const std::vector<Attributes> lists = attribute_lists();
    for (const std::vector<Value>& operands : operand_lists(op)) {
      if (std::ssize(operands) < info(op).min_operands || std::ssize(operands) > info(op).max_operands) continue;
      for (const Attributes& attributes : lists) {
        try {
          return {test_.graph.add(op, operands, attributes)};
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next may fit
        }
      }
    }
    return samples;
  }

 private:
  // Never zero, so that anything may divide.
  Value data(const Sizes& shape) {
    Sizes values(element_count(shape));
    for (int64_t& value : values) value = test_.pick({-3, -2, -1, 1, 2, 3});
    return test_.input(tensor_of(dtype_, shape, values));
  }

  Value indices(const Sizes& shape) { return minimum(abs(test_.input(test_.whole_numbers(shape, DType::Int64))), 2); }

  std::vector<std::vector<Value>> operand_lists(Op op) {
    const Sizes shape{2, 3, 4, 20};
    const Value x = data(shape);
    const Value y = data(shape);
    if (op == Op::CheckIndex) return {{cast(indices(shape), dtype_)}};
    if (op == Op::NonMaxSuppression) return {{data({5, 4})}};
    if (has_trait(op, Trait::Indexed))
      return {{x, indices({3})}, {x, indices(shape)}, {x, indices({3}), y}, {x, indices(shape), y}};
    const Value mask = test_.input(test_.whole_numbers(shape, DType::Bool));
    return {{x},
            {x, y},
            {mask, x, y},
            {data({9})},
            {data({2})},
            {x, data({20, 3})},
            {x, data({})},
            {x, data({2, 3, 3, 19})},
            {x, data({3, 3, 2, 2})},
            {data({2, 3, 3, 19}), data({3, 3, 2, 2})},
            {data({2, 3, 3, 19})},
            {x, data({20}), data({20})},
            {x, data({20}), y},
            {x, y, y},
            {x, y, y, data({2, 3, 4, 20})},
            {x, y, y, y, y},
            {}};
  }

  static std::vector<Attributes> attribute_lists() {
    const Attributes common = attributes_of({{1, 1}, {1, 1}, {0, 0}, {0, 0}})
                                  .with("kernel", Shape{2, 2})
                                  .with("groups", int64_t{1})
                                  .with("axis", int64_t{1})
                                  .with("axes", Sizes{1, 3})
                                  .with("order", Sizes{0, 2, 1, 3})
                                  .with("shape", Shape{2, 3, 4, 20})
                                  .with("before", Shape{0, 1, 0, 2})
                                  .with("after", Shape{1, 0, 0, 2})
                                  .with("start", Dim(0))
                                  .with("step", int64_t{1})
                                  .with("count", Dim(7))
                                  .with("value", Dim(7))
                                  .with("stream", int64_t{0})
                                  .with("of", int64_t{0})
                                  .with("min", -1.0)
                                  .with("max", 2.0)
                                  .with("epsilon", 1e-5)
                                  .with("scale", 0.1)
                                  .with("threshold", 0.5)
                                  .with("scales", std::vector<double>{0, 0})
                                  .with("mode", std::string("nearest"))
                                  .with("reduction", std::string("max"))
                                  .with("what", std::string("index"));
    return {common.with("size", Shape{4, 20}), common.with("size", Dim(3))};
  }

  Case& test_;
  DType dtype_;
};

// These never become steps: they name tensors, divide a graph into plans, or are expanded or matched into layers.
// A sum over processes needs other processes.
bool is_not_planned(Op op) {
  return has_trait(op, Trait::Leaf | Trait::Control) || op == Op::Quantize || op == Op::Dequantize ||
         op == Op::AllReduce;
}

TEST(Coverage, NoOperatorRunsOnTheReferenceInterpreter) {
  for (Op op : kOperators) {
    if (is_not_planned(op)) continue;
    int samples = 0;
    for (DType dtype : kEveryDType) {
      Case test(static_cast<int>(dtype));
      const std::vector<Value> results = Sampler(test, dtype).samples_of(op);
      if (results.empty()) continue;
      ++samples;
      SCOPED_TRACE(message("{} of {}", op, dtype));
      const bool is_on_reference =
          test.expect_match(results, dtype == DType::Float64 ? 1e-13 : 1e-5).contains("reference");
      EXPECT_TRUE(!is_on_reference || (op == Op::NonMaxSuppression && dtype == DType::Float64));
    }
    // Any other composite without a kernel is expanded, into operators that are tested here.
    const bool can_reach_reference = info(op).expand == nullptr || has_trait(op, Trait::Direct);
    EXPECT_TRUE(samples > 0 || !can_reach_reference) << to_text(op) << " needs operands and attributes in Sampler";
  }
}

}  // namespace
}  // namespace kiln::testing
