// Einstein summation, as one matrix product for each pair of operands, the cheapest pair first.
#include <algorithm>
#include <cctype>
#include <cmath>

#include "import/rules.h"

namespace kiln::aten {
namespace {

// Each axis has a letter. The axes of an ellipsis get the characters 1, 2, ... counted from its end.
using Labels = std::string;

struct Labelled {
  Value value;
  Labels labels;
};

bool holds(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

template <class Test>
Labels those(Labels labels, Test test) {
  std::erase_if(labels, [&](char label) { return !test(label); });
  return labels;
}

Labels expanded(Labels term, int64_t rank) {
  const size_t dots = term.find("...");
  Labels hidden;
  for (int64_t count = rank + 3 - std::ssize(term); dots != Labels::npos && count > 0; --count)
    hidden += static_cast<char>(count);
  if (dots != Labels::npos) term.replace(dots, 3, hidden);
  require<ShapeError>(std::ssize(term) == rank, "its equation does not fit its operands");
  return term;
}

Shape sizes_of(const Labelled& x, const Labels& labels) {
  Shape shape;
  for (char label : labels) shape.push_back(x.value.shape()[x.labels.find(label)]);
  return shape;
}

Value arranged(const Labelled& x, const Labels& labels) {
  Sizes order;
  for (char label : labels) order.push_back(static_cast<int64_t>(x.labels.find(label)));
  return permute(x.value, order);
}

// Takes the diagonal of a repeated label, and drops the axes of size one, which broadcast.
Labelled with_distinct_labels(Labelled x) {
  for (size_t axis = x.labels.size(); axis-- > 0;) {
    const size_t first = x.labels.find(x.labels[axis]);
    const auto index = static_cast<int>(axis);
    if (first == axis && x.value.size(index) != 1) continue;
    if (x.value.size(index) != 1) {
      Shape shape = x.value.shape();
      shape[axis] = 1;
      const Value counting = spread(iota(x.value.graph(), shape[first]), static_cast<int>(first), x.value.rank());
      x.value = gather(x.value, broadcast(counting, shape), index);
    }
    x = {squeeze(x.value, {index}), x.labels.erase(axis, 1)};
  }
  return x;
}

Labelled summed_down_to(const Labelled& x, const Labels& needed) {
  Sizes axes;
  for (int64_t axis = 0; axis < std::ssize(x.labels); ++axis) {
    if (!holds(needed, x.labels[axis])) axes.push_back(axis);
  }
  return {squeeze(sum(x.value, axes), axes), those(x.labels, [&](char label) { return holds(needed, label); })};
}

Labelled contract(Labelled a, Labelled b, const Labels& needed) {
  a = summed_down_to(a, needed + b.labels);
  b = summed_down_to(b, needed + a.labels);
  const Labels batch = those(a.labels, [&](char label) { return holds(b.labels, label) && holds(needed, label); });
  const Labels inner = those(a.labels, [&](char label) { return holds(b.labels, label) && !holds(needed, label); });
  const Labels rows = those(a.labels, [&](char label) { return !holds(b.labels, label); });
  const Labels columns = those(b.labels, [&](char label) { return !holds(a.labels, label); });
  const auto as_matrices = [&](const Labelled& x, const Labels& first, const Labels& second) {
    Shape shape = sizes_of(x, batch);
    shape.insert(shape.end(), {product(sizes_of(x, first)), product(sizes_of(x, second))});
    return reshape(arranged(x, batch + first + second), shape);
  };
  const Value left = as_matrices(a, rows, inner);
  const Value right = as_matrices(b, inner, columns);
  Shape shape = sizes_of(a, batch + rows);
  for (const Dim& size : sizes_of(b, columns)) shape.push_back(size);
  return {reshape(inner.empty() ? left * right : matmul(left, right), shape), batch + rows + columns};
}

// What the result and the other terms need of a pair's product.
Labels needed_of(const std::vector<Labelled>& terms, size_t first, size_t second, Labels result) {
  for (size_t other = 0; other < terms.size(); ++other) {
    if (other != first && other != second) result += terms[other].labels;
  }
  return result;
}

// The products that it takes and the elements that it stores. A dynamic size counts as a typical one.
double cost_of(const Labelled& a, const Labelled& b, const Labels& needed) {
  constexpr double kTypicalSize = 256;
  double products = 1;
  double elements = 1;
  for (char label : a.labels + those(b.labels, [&](char other) { return !holds(a.labels, other); })) {
    const Dim::Interval bounds = sizes_of(holds(a.labels, label) ? a : b, {label})[0].bounds();
    const double size = std::max(bounds.min, std::min(kTypicalSize, bounds.max));
    if (holds(needed, label)) elements *= size;
    if (holds(needed, label) || (holds(a.labels, label) && holds(b.labels, label))) products *= size;
  }
  return products + elements;
}

// Greedily, and among equals from the left.
Labelled contract_all(std::vector<Labelled> terms, const Labels& result) {
  constexpr size_t kMostCompared = 32;
  while (terms.size() > 1) {
    std::tuple<double, size_t, size_t> best{HUGE_VAL, 0, 1};
    for (size_t second = 1; second < std::min(terms.size(), kMostCompared); ++second) {
      for (size_t first = 0; first < second; ++first)
        best = std::min(best,
                        {cost_of(terms[first], terms[second], needed_of(terms, first, second, result)), first, second});
    }
    const auto [cost, first, second] = best;
    terms[first] = contract(terms[first], terms[second], needed_of(terms, first, second, result));
    terms.erase(terms.begin() + static_cast<int64_t>(second));
  }
  return terms.at(0);
}

// The ellipsis, and then the letters that occur once, in order.
Labels implied_result(const std::string& inputs) {
  Labels once =
      those(inputs, [&](char label) { return std::isalpha(label) != 0 && std::ranges::count(inputs, label) == 1; });
  std::ranges::sort(once);
  return "..." + once;
}

}  // namespace

Value einsum(const AtenCall& call, std::span<const Value> operands) {
  call.ignore({"path"});
  const std::string equation = those(call.text_or("equation", ""), [](char letter) { return letter != ' '; });
  const size_t arrow = equation.find("->");
  std::string inputs = equation.substr(0, arrow) + ",";
  const Shape shape = call.result_type().shape;
  const Labels result =
      expanded(arrow == std::string::npos ? implied_result(inputs) : equation.substr(arrow + 2), std::ssize(shape));
  std::vector<Labelled> terms;
  for (Value operand : operands) {
    terms.push_back(with_distinct_labels(
        {cast(operand, call.dtype()), expanded(inputs.substr(0, inputs.find(',')), operand.rank())}));
    inputs.erase(0, inputs.find(',') + 1);
  }
  const Labelled total = summed_down_to(contract_all(std::move(terms), result), result);
  return reshape(arranged(total, those(result, [&](char label) { return holds(total.labels, label); })), shape);
}

}  // namespace kiln::aten
