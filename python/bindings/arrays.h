#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "kiln/compile.h"

// NumPy has no bfloat16 and Kiln has no uint16, so one stands for the other across this border.
namespace kiln::python {

namespace nb = nanobind;

using ReleasesGil = nb::call_guard<nb::gil_scoped_release>;
using AnyArray = nb::ndarray<nb::ro, nb::device::cpu>;
using DenseArray = nb::ndarray<nb::ro, nb::device::cpu, nb::c_contig>;

BorrowedWeight borrow_weight(const AnyArray& array);
Tensor borrow(const DenseArray& array);
std::vector<Tensor> borrow(const std::vector<DenseArray>& arrays);

/// These share the tensors' memory.
nb::object to_numpy(const Tensor& tensor);
nb::list to_numpy(const std::vector<Tensor>& tensors);
nb::dict to_numpy(const std::map<std::string, Tensor>& tensors);

/// Runs `work`, which must not touch Python, while other threads have the interpreter.
template <class Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release released;
  return work();
}

template <class Saved>
nb::bytes bytes_of(const Saved& saved) {
  const std::string file = without_gil([&] { return saved.to_bytes(); });
  return nb::bytes(file.data(), file.size());
}

void bind_files(nb::module_& module);
void bind_program(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_precision(nb::module_& module);
void bind_compiler(nb::module_& module);
void bind_trainer(nb::module_& module);
void bind_model(nb::module_& module);
void bind_executorch(nb::module_& module);
void bind_exporters(nb::module_& module);

}  // namespace kiln::python
