#include "export/stablehlo/fusion.h"
#include "export/stablehlo/translator.h"

namespace kiln::stablehlo {

Slot Translator::barrier(Slot x, const Shape& shape) {
  const std::string text = function_.type(x);
  const Slot result = function_.add(text, message("stablehlo.optimization_barrier {} : {}", Function::name(x), text));
  return is_static(shape) ? result : write_sizes_of(function_, result, shape, size_source());
}

Slot Translator::unfused(Slot x, const Shape& shape) {
  constexpr int64_t kMaxFusedElements = 1024;
  return is_static(shape) && product(shape).constant() <= kMaxFusedElements ? x : barrier(x, shape);
}

Slot Translator::apart(Value x) { return barrier(slot(x), x.shape()); }

Slot Translator::unsliced(Value x) { return is_view_of_slice(x) ? apart(x) : slot(x); }

Slot Translator::whole(Value x) { return is_stored(x) ? unsliced(x) : apart(x); }

Slot Translator::copy_of(Value x) {
  const Value truth = scalar(x.graph(), DType::Bool, 1.0);
  const Slot hidden = barrier(slot(truth));
  const Slot mask = x.rank() == 0 ? hidden : moved(broadcast(truth, x.shape()), {hidden});
  return function_.apply(name_of(Op::Where), {mask, slot(x), slot(full_like(x, 0))}, "", held(x.type()));
}

Slot Translator::overwritable(Value x) { return is_shared(x) ? copy_of(x) : slot(x); }

Slot Translator::isolated(Value x) {
  if (is_static(x.shape())) return info(x.op()).kind == OpKind::View ? copy_of(x) : overwritable(x);
  return barrier(is_stored(x) ? copy_of(x) : overwritable(x), x.shape());
}

}  // namespace kiln::stablehlo
