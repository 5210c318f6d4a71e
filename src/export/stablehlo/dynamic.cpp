#include "export/stablehlo/dynamic.h"

#include <algorithm>

namespace kiln::stablehlo {
namespace {

Slot cast_index(Function& function, Slot number, const std::string& type) {
  return function.add(type,
                      message("arith.index_cast {} : {} to {}", Function::name(number), function.type(number), type));
}

std::string sizes_text(Function& function, const Shape& sizes, const SizeSource& source) {
  std::vector<std::string> parts;
  for (const Dim& size : sizes) {
    parts.push_back(size.is_constant() ? to_text(size) : Function::name(cast_index(function, source(size), "index")));
  }
  return join(parts, ", ");
}

std::string dynamic_sizes_text(Function& function, Shape shape, const SizeSource& source) {
  std::erase_if(shape, [](const Dim& size) { return size.is_constant(); });
  return sizes_text(function, shape, source);
}

class DynamicWriter {
 public:
  DynamicWriter(Function& function, Value x, std::span<const Slot> operands, const SizeSource& size)
      : function_(function),
        x_(x),
        operands_(operands),
        size_(size),
        type_(tensor_text(held(x.type()))),
        element_(element_text(held(x.type()).dtype)) {}

  Slot iota() {
    return each_element({}, {}, [&](auto) { return convert(position(0), "i64"); });
  }

  Slot reshape() {
    const auto sizes = [&](const Shape& shape) { return is_static(shape) ? "" : "{" + dynamic_sizes(shape) + "}"; };
    return function_.add(type_, message("flow.tensor.reshape {} : {}{} -> {}{}", data(), data_type(),
                                        sizes(x_.operand(0).shape()), type_, sizes(x_.shape())));
  }

  Slot broadcast() {
    const Value source = x_.operand(0);
    std::vector<std::string> places;
    for (int axis = 0; axis < source.rank(); ++axis) {
      places.push_back(source.size(axis) == 1 ? "0" : message("d{}", axis + x_.rank() - source.rank()));
    }
    return each_element({operands_[0], element_}, join(places, ", "), [](Slot element) { return element; });
  }

  Slot slice() {
    const int64_t axis = x_.attributes().integer("axis");
    Shape starts(x_.rank(), 0);
    Sizes steps(x_.rank(), 1);
    starts[axis] = x_.attributes().dim("start");
    steps[axis] = x_.attributes().integer("step");
    return function_.add(type_, message("tensor.extract_slice {}[{}] [{}] {} : {} to {}", data(), indices(starts),
                                        indices(x_.shape()), steps, data_type(), type_));
  }

  Slot pad() {
    const Slot filler = function_.add(
        element_, message("tensor.extract {}[] : {}", Function::name(operands_[1]), function_.type(operands_[1])));
    std::vector<Slot> place(x_.rank());
    for (Slot& each : place) each = function_.declare("index");
    return function_.add(
        type_, message("tensor.pad {} low[{}] high[{}] {{ ^bb0({}): tensor.yield {} : {} }} : {} to {}", data(),
                       indices(x_.attributes().dims("before")), indices(x_.attributes().dims("after")),
                       function_.arguments(place), Function::name(filler), element_, data_type(), type_));
  }

  // The device may get here before the host has seen the indices' check fail, so they are kept in range.
  Slot take() {
    const auto axis = static_cast<int>(x_.attributes().integer("axis"));
    const std::string last = Function::name(size_(max(x_.operand(0).size(axis) - 1, 0)));
    return each_element({operands_[1], "i64"}, message("d{}", axis), [&](Slot index) {
      const Slot safe = function_.add("i64", message("arith.minui {}, {} : i64", Function::name(index), last));
      std::vector<Slot> place(x_.rank());
      for (int other = 0; other < x_.rank(); ++other) {
        place[other] = other == axis ? convert(safe, "index") : position(other);
      }
      return function_.add(element_,
                           message("tensor.extract {}[{}] : {}", data(), Function::names(place), data_type()));
    });
  }

 private:
  struct Source {
    Slot tensor = -1;
    std::string element;
  };

  std::string data() const { return Function::name(operands_[0]); }
  std::string data_type() const { return function_.type(operands_[0]); }
  Slot position(int axis) { return function_.add("index", message("linalg.index {} : index", axis)); }

  Slot convert(Slot number, const std::string& type) { return cast_index(function_, number, type); }
  std::string indices(const Shape& sizes) { return sizes_text(function_, sizes, size_); }
  std::string dynamic_sizes(const Shape& shape) { return dynamic_sizes_text(function_, shape, size_); }

  // `compute` is given the element of `source` at `place`, if there is a source.
  Slot each_element(const Source& source, const std::string& place, const std::function<Slot(Slot)>& compute) {
    std::vector<std::string> axes(x_.rank());
    for (int axis = 0; axis < x_.rank(); ++axis) axes[axis] = message("d{}", axis);
    const auto map = [&](const std::string& to) { return message("affine_map<({}) -> ({})>", join(axes, ", "), to); };
    std::vector<std::string> maps{map(join(axes, ", "))};
    std::vector<Slot> elements{function_.declare(element_)};
    std::string inputs;
    if (source.tensor >= 0) {
      maps.insert(maps.begin(), map(place));
      elements.insert(elements.begin(), function_.declare(source.element));
      inputs = message("ins({} : {}) ", Function::name(source.tensor), function_.type(source.tensor));
    }
    const Slot empty = function_.add(type_, message("tensor.empty({}) : {}", dynamic_sizes(x_.shape()), type_));
    const std::string body =
        function_.region([&] { function_.finish_block("linalg.yield", std::vector{compute(elements[0])}); });
    return function_.add(
        type_,
        message("linalg.generic {{indexing_maps = [{}], iterator_types = [{}]}} {}outs({} : {}) {{ ^bb0({}):{}}} -> {}",
                join(maps, ", "), join(std::vector<std::string>(x_.rank(), string_literal("parallel")), ", "), inputs,
                Function::name(empty), type_, function_.arguments(elements), body, type_));
  }

  Function& function_;
  Value x_;
  std::span<const Slot> operands_;
  const SizeSource& size_;
  std::string type_;
  std::string element_;
};

constexpr std::pair<Op, std::string_view> kScalarForms[] = {
    {Op::Add, "addi"},       {Op::Sub, "subi"},
    {Op::Mul, "muli"},       {Op::Div, "divsi"},
    {Op::Maximum, "maxsi"},  {Op::Minimum, "minsi"},
    {Op::Equal, "cmpi eq,"}, {Op::NotEqual, "cmpi ne,"},
    {Op::Less, "cmpi slt,"}, {Op::LessEqual, "cmpi sle,"},
};

}  // namespace

std::optional<Slot> write_dynamic(Function& function, Value x, std::span<const Slot> operands, const SizeSource& size) {
  DynamicWriter writer(function, x, operands, size);
  switch (x.op()) {
    case Op::Iota: return writer.iota();
    case Op::Reshape: return writer.reshape();
    case Op::Broadcast: return writer.broadcast();
    case Op::Slice: return writer.slice();
    case Op::Pad: return writer.pad();
    case Op::Take: return writer.take();
    default: return std::nullopt;
  }
}

Slot write_sizes_of(Function& function, Slot x, const Shape& shape, const SizeSource& size) {
  const std::string type = function.type(x);
  return function.add(type, message("flow.tensor.tie_shape {} : {}{{{}}}", Function::name(x), type,
                                    dynamic_sizes_text(function, shape, size)));
}

Slot write_scalar(Function& function, Value x, std::span<const Slot> operands) {
  const std::string type = element_text(x.dtype());
  const std::string given = function.type(operands[0]);
  const std::string names = Function::names(operands);

  if (x.op() == Op::CheckIndex) {
    write_check(function, operands[0], x.attributes().text("what"));
    return operands[0];
  }
  if (x.op() == Op::Not) {
    const Slot truth = function.add(type, "arith.constant true");
    return function.add(type, message("arith.xori {}, {} : i1", names, Function::name(truth)));
  }
  if (x.op() == Op::Cast) return function.add(type, message("arith.extui {} : {} to {}", names, given, type));
  const auto* form = std::ranges::find(kScalarForms, x.op(), &std::pair<Op, std::string_view>::first);
  require<UnsupportedError>(form != std::end(kScalarForms), "it cannot be part of a size");
  return function.add(type, message("arith.{} {} : {}", form->second, names, given));
}

void write_check(Function& function, Slot number, std::string_view complaint) {
  constexpr int kInvalidArgument = 3;  // IREE's status code
  const Slot flag = function.add("i32", message("arith.trunci {} : i64 to i32", Function::name(number)));
  const Slot code = function.add("i32", message("arith.constant {} : i32", kInvalidArgument));
  const Slot status = function.add("i32", message("arith.muli {} : i32", Function::names(std::vector{flag, code})));
  function.add_all({}, message("util.status.check_ok {}, {}", Function::name(status), string_literal(complaint)));
}

}  // namespace kiln::stablehlo
