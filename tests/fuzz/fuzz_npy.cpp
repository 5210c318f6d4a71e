#include "core/elements.h"
#include "fuzzing.h"
#include "kiln/npy.h"

namespace kiln::fuzzing {

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  allowing_refusals([&] { elements_of<double>(load_npy(as_file({data, size}))); });
  return 0;
}

}  // namespace kiln::fuzzing
