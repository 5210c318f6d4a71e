#include <pthread.h>

#include <csignal>
#include <cstring>

#include "arrays.h"
#include "kiln/interrupt.h"

namespace kiln::python {
namespace {

uint64_t main_thread = 0;

// A message may quote a damaged file, so it need not be valid UTF-8.
void raise_as(const char* name, const std::exception& error) {
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
  PyErr_SetObject(nb::module_::import_("torchkiln.errors").attr(name).ptr(), text.ptr());
}

// Other handlers wait until the call is over, since they may well use the program that it has locked.
bool was_ctrl_c_pressed() {
  if (PyThread_get_thread_ident() != main_thread) return false;
  const nb::gil_scoped_acquire held;
  if (PyOS_InterruptOccurred() == 0) return false;
  const nb::module_ signal = nb::module_::import_("_signal");
  if (signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return true;
  PyErr_SetInterrupt();
  return false;
}

void watch_for_ctrl_c() {
  main_thread = nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  set_interrupt_check(was_ctrl_c_pressed);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const CaptureError& error) {
    raise_as("CaptureError", error);
  } catch (const UnsupportedError& error) {
    raise_as("UnsupportedError", error);
  } catch (const InputError& error) {
    raise_as("InputError", error);
  } catch (const FileError& error) {
    raise_as("FileError", error);
  } catch (const BackendError& error) {
    raise_as("BackendError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  }
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // a program that a global still holds at exit is no fault
  nanobind::register_exception_translator(kiln::python::translate);
  kiln::python::watch_for_ctrl_c();
  kiln::python::bind_files(module);
  kiln::python::bind_program(module);
  kiln::python::bind_generation(module);
  kiln::python::bind_precision(module);
  kiln::python::bind_compiler(module);
  kiln::python::bind_trainer(module);
  kiln::python::bind_model(module);
  kiln::python::bind_executorch(module);
  kiln::python::bind_exporters(module);
}
