#pragma once

#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {

constexpr int64_t kLineBytes = 64;

/// Asks for the next call's memory a few lines at a time, so that its traffic is spread under this call's arithmetic.
class Prefetcher {
 public:
  /// For `runs` runs of `steps` steps each, with a call of `advance` before each chunk of a run.
  KILN_INLINE Prefetcher(const Prefetch& first, const Prefetch& second, int64_t runs, int64_t steps,
                         int64_t least_chunk)
      : now_(first), later_(second), chunk_(least_chunk) {
    const int64_t lines = (now_.bytes * now_.pieces + later_.bytes * later_.pieces) / kLineBytes;
    while (chunk_ < steps && lines * 2 * chunk_ <= kTurnLines * runs * steps) chunk_ *= 2;
    const int64_t turns = runs * ((steps + chunk_ - 1) >> __builtin_ctzll(chunk_));
    turn_bytes_ = kLineBytes * (lines <= kLeastLines * turns || turns == 0 ? kLeastLines : (lines - 1) / turns + 1);
    if (now_.pieces == 0) start_later();
  }

  /// A power of two, as `least_chunk` must be.
  KILN_INLINE int64_t chunk() const { return chunk_; }

  KILN_INLINE void advance() {
    if (now_.pieces == 0) return;
    intptr_t at = now_.at;
    int64_t budget = turn_bytes_;
    do {
      const intptr_t stop = smaller(at + budget, now_.end);
      budget -= stop - at;
      do {
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);  // NOLINT(performance-no-int-to-ptr)
        at = opaque(at + kLineBytes);
      } while (at < stop);
      if (at < now_.end) break;
      if (--now_.pieces == 0) return start_later();
      now_.end += now_.stride;
      at = now_.end - now_.bytes;
    } while (budget > 0);
    now_.at = at;
  }

 private:
  // A turn costs more than a few lines do, and many lines at once would fill the queue of misses.
  static constexpr int64_t kLeastLines = 4;
  static constexpr int64_t kTurnLines = 8;

  // Pieces of whole lines. The addresses are numbers, since they may lie outside any array.
  struct Stream {
    KILN_INLINE explicit Stream(const Prefetch& ahead)
        : at(reinterpret_cast<intptr_t>(ahead.first)),
          bytes(ahead.bytes),
          stride(ahead.stride),
          pieces(bytes > 0 && ahead.count > 0 ? ahead.count : 0) {
      if (pieces > 1 && stride == bytes) bytes *= pieces, pieces = 1;
      bytes = (bytes + (at & (kLineBytes - 1)) + kLineBytes - 1) & -kLineBytes;
      end = at + bytes;
    }
    intptr_t at;
    intptr_t end;
    int64_t bytes;
    int64_t stride;
    int64_t pieces;
  };

  KILN_INLINE void start_later() {
    now_ = later_;
    later_.pieces = 0;
  }

  Stream now_;
  Stream later_;
  int64_t chunk_;
  int64_t turn_bytes_;
};

}  // namespace kiln::kernels::KILN_ISA
