#include "kernels/linalg/non_max_suppression.h"
#include <cmath>

namespace kiln::kernels {

void non_max_suppression(const float* boxes, int64_t count, double threshold, uint8_t* stays, float* scratch,
                         const CpuContext& cpu) {
  // torchvision compares in double, and a float is above that just if it is above the float below.
  auto bound = static_cast<float>(threshold);
  if (bound > threshold) bound = std::nextafter(bound, -HUGE_VALF);
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i, boxes += 4) {
    const float box[] = {boxes[0], boxes[1], boxes[2], boxes[3], (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])};
    stays[i] = cpu.micro->linalg->overlaps_any(box, {scratch, count}, kept, bound) ? 0 : 1;
    for (int64_t row = 0; row < std::ssize(box); ++row) scratch[row * count + kept] = box[row];
    kept += stays[i];
  }
}

}  // namespace kiln::kernels
