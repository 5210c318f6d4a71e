#include <algorithm>

#include "reference/operators.h"

namespace kiln::reference {
namespace {

// In the boxes' own precision, so that an overlap near the threshold falls on the same side as torchvision's.
template <class Real>
void suppress_overlaps(const Call& call) {
  const std::vector<Real> boxes = elements_of<Real>(call[0]);
  const double threshold = call.attributes.real("threshold");
  const auto area = [](const Real* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  std::vector<const Real*> kept;
  for (int64_t index = 0; index < call.result.size(); ++index) {
    const Real* box = &boxes[4 * index];
    const bool stays = std::ranges::none_of(kept, [&](const Real* better) {
      const auto shared = [&](int axis) {
        return std::max<Real>(0, std::min(better[axis + 2], box[axis + 2]) - std::max(better[axis], box[axis]));
      };
      const Real overlap = shared(0) * shared(1);
      return overlap / (area(better) + area(box) - overlap) > threshold;
    });
    call.result.data<uint8_t>()[index] = stays ? 1 : 0;
    if (stays) kept.push_back(box);
  }
}

}  // namespace

void non_max_suppression(const Call& call) {
  call[0].dtype() == DType::Float64 ? suppress_overlaps<double>(call) : suppress_overlaps<float>(call);
}

}  // namespace kiln::reference
