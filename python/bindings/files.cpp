#include <nanobind/stl/filesystem.h>

#include "arrays.h"
#include "kiln/atomic_file.h"

namespace kiln::python {

void bind_files(nb::module_& module) {
  nb::class_<AtomicFile>(module, "AtomicFile")
      .def(nb::init<std::filesystem::path>())
      .def_prop_ro("descriptor", &AtomicFile::descriptor)
      .def("commit", &AtomicFile::commit, ReleasesGil())
      .def("discard", &AtomicFile::discard, ReleasesGil());
}

}  // namespace kiln::python
