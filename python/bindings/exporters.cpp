#include "arrays.h"

namespace kiln::python {

void bind_exporters(nb::module_& /*module*/) {}

}  // namespace kiln::python
