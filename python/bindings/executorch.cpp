#include "arrays.h"

namespace kiln::python {

void bind_executorch(nb::module_& /*module*/) {}

}  // namespace kiln::python
