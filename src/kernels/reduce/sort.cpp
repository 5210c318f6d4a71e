// Numbers become integer keys in the same order, which are then counted and dealt out with no branch on the data.
#include "kernels/reduce/sort.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

namespace kiln::kernels {
namespace {

// A lane's keys, and two arrays of entries.
constexpr int64_t kKeysPerElement = 5;
constexpr int kMaxDigitBits = 11;

template <class T>
auto key_of(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x;
  } else {
    using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    constexpr Key kMost = std::numeric_limits<Key>::max();
    const auto bits = std::bit_cast<Key>(x);
    const Key size = bits & kMost;
    return size > std::bit_cast<Key>(std::numeric_limits<T>::infinity()) ? kMost : (bits < 0 ? -size : size);
  }
}

template <class Key>
class LaneSorter {
 public:
  struct Entry {
    Key key;
    Key position;
  };

  LaneSorter(std::byte* work, int64_t length)
      : length_(length),
        keys_(reinterpret_cast<Key*>(work)),
        entries_(reinterpret_cast<Entry*>(keys_ + length)),
        spare_(entries_ + length) {}

  template <class T>
  void load(const T* x, int64_t stride, bool descending) const {
    const Key flip = descending ? -1 : 0;
    Key* keys = keys_;
    for (int64_t i = 0, length = length_; i < length; ++i) keys[i] = key_of(x[i * stride]) ^ flip;
  }

  /// The entries of these ranks, in order.
  const Entry* find(Range ranks) const {
    constexpr int64_t kFew = 8;
    const bool prunes = length_ >= 4 * kFew && ranks.end * kFew <= length_;
    const std::span<Entry> entries = prunes ? candidates_for(ranks.end) : all_entries();
    return ranks.size() == 1 ? select(entries, ranks.begin) : sort(entries) + ranks.begin;
  }

 private:
  using Unsigned = std::make_unsigned_t<Key>;
  using Counts = std::array<Unsigned, size_t{1} << kMaxDigitBits>;
  // Up to here, comparing all pairs on vectors is the fastest sort.
  static constexpr int64_t kMaxCounted = sizeof(Key) == 4 ? 128 : 48;

  // Some bits of a key's distance from the least.
  struct Digit {
    Unsigned least;
    int shift;
    int bits;

    int64_t values() const { return int64_t{1} << bits; }
    Unsigned of(const Entry& entry) const { return (entry.key - least) >> shift & ((Unsigned{1} << bits) - 1); }
  };

  std::span<Entry> all_entries() const {
    Entry* entries = entries_;
    const int64_t count = length_;
    for (int64_t i = 0; i < count; ++i) entries[i] = {keys_[i], static_cast<Key>(i)};
    return {entries, entries + count};
  }

  // All the bits in which the keys differ.
  static Digit span_of(std::span<const Entry> entries) {
    Key least = entries[0].key;
    Key most = least;
    for (const Entry& entry : entries) {
      least = std::min(least, entry.key);
      most = std::max(most, entry.key);
    }
    return {static_cast<Unsigned>(least), 0,
            static_cast<int>(std::bit_width(static_cast<Unsigned>(most) - static_cast<Unsigned>(least)))};
  }

  static int digit_bits_for(size_t count) { return count < 2048 ? 8 : kMaxDigitBits; }

  static void count_digits(std::span<const Entry> entries, const Digit digit, Counts& counts) {
    std::fill_n(counts.begin(), digit.values(), 0);
    for (const Entry& entry : entries) ++counts[digit.of(entry)];
  }

  const Entry* sort_by_counting(std::span<const Entry> entries) const {
    constexpr int64_t kGroup = 16 / sizeof(Key) * 2;
    const int64_t padded = round_up(std::ssize(entries), kGroup);
    std::array<Key, kMaxCounted> keys;
    std::array<uint8_t, kMaxCounted> equals{};
    for (int64_t i = 0; i < padded; ++i)
      keys[i] = i < std::ssize(entries) ? entries[i].key : std::numeric_limits<Key>::max();
    for (int64_t first = 0; first < padded; first += kGroup) {
      std::array<Key, kGroup> below{};
      for (const Entry& other : entries) {
#pragma GCC unroll 1  // or the outer loop is vectorised instead
        for (int64_t i = 0; i < kGroup; ++i) below[i] += other.key < keys[first + i] ? 1 : 0;
      }
      for (int64_t i = 0; i < std::min(kGroup, std::ssize(entries) - first); ++i)
        spare_[below[i] + equals[below[i]]++] = entries[first + i];
    }
    return spare_;
  }

  // A radix sort, from the lowest digit.
  const Entry* sort(std::span<Entry> entries) const {
    if (std::ssize(entries) <= kMaxCounted) return sort_by_counting(entries);
    const Digit whole = span_of(entries);
    const int64_t passes = divide_up(whole.bits, digit_bits_for(entries.size()));
    std::span<Entry> others(spare_, entries.size());
    Counts places;
    for (int pass = 0; pass < passes; ++pass, std::swap(entries, others)) {
      const auto bits = static_cast<int>(divide_up(whole.bits, passes));
      const Digit digit{whole.least, pass * bits, bits};
      count_digits(entries, digit, places);
      Unsigned before = 0;
      for (int64_t value = 0; value < digit.values(); ++value) before += std::exchange(places[value], before);
      for (const Entry& entry : entries) others[places[digit.of(entry)]++] = entry;
    }
    return entries.data();
  }

  // Keeps only the entries whose highest digit is that of the rank, until few are left.
  const Entry* select(std::span<Entry> entries, int64_t rank) const {
    constexpr size_t kFew = 32;
    Counts counts;
    while (entries.size() > kFew) {
      const Digit whole = span_of(entries);
      if (whole.bits == 0) return &entries[rank];
      const int bits = std::min({whole.bits, kMaxDigitBits, static_cast<int>(std::bit_width(entries.size())) - 1});
      const Digit digit{whole.least, whole.bits - bits, bits};
      count_digits(entries, digit, counts);
      Unsigned chosen = 0;
      for (; rank >= static_cast<int64_t>(counts[chosen]); ++chosen) rank -= counts[chosen];
      size_t kept = 0;
      for (const Entry entry : entries) {
        entries[kept] = entry;
        kept += digit.of(entry) == chosen ? 1 : 0;
      }
      entries = entries.first(kept);
    }
    return sort_by_counting(entries) + rank;
  }

  // With the keys as a matrix, at least `count` of them are no greater than that many of its columns' minima. Only
  // those few columns need a second look.
  std::span<Entry> candidates_for(int64_t count) const {
    const auto balanced =
        static_cast<int64_t>(std::sqrt(static_cast<double>(length_) * static_cast<double>(count)) / 2);
    const int64_t columns = round_up(std::max(balanced, 2 * count), 4);
    Key* minima = reinterpret_cast<Key*>(spare_ + columns);
    std::copy_n(keys_, columns, minima);
    for (int64_t first = columns; first < length_; first += columns) {
      const Key* row = keys_ + first;
      for (int64_t i = 0, end = std::min(columns, length_ - first); i < end; ++i)
        minima[i] = std::min(minima[i], row[i]);
    }
    for (int64_t i = 0; i < columns; ++i) entries_[i] = {minima[i], 0};
    const Key bound = select({entries_, entries_ + columns}, count - 1)->key;
    Key* chosen = minima;
    int64_t chosen_count = 0;
    for (int64_t i = 0; i < columns; ++i) {
      const bool is_chosen = minima[i] <= bound;
      chosen[chosen_count] = static_cast<Key>(i);
      chosen_count += is_chosen ? 1 : 0;
    }
    Entry* end = entries_;
    for (int64_t first = 0; first < length_; first += columns) {
      for (int64_t i = 0; i < chosen_count && first + chosen[i] < length_; ++i) {
        *end = {keys_[first + chosen[i]], static_cast<Key>(first + chosen[i])};
        end += end->key <= bound ? 1 : 0;
      }
    }
    return {entries_, end};
  }

  int64_t length_;
  Key* keys_;
  Entry* entries_;
  Entry* spare_;
};

}  // namespace

Sort::Sort(const Lanes& lanes, bool descending, int64_t count, const CpuContext& cpu)
    : lanes_(lanes),
      descending_(descending),
      count_(count),
      cpu_(cpu),
      work_(scratch_.add<std::byte>(lanes.length * kKeysPerElement * (has_short_keys() ? 4 : 8),
                                    lanes.count() > 1 ? cpu.threads() : 1)) {}

void Sort::run(const void* x, const int64_t* first_ranks, int64_t step, int64_t* positions, std::byte* scratch) const {
  const auto run_lanes = [&]<class Key, class T>(Key, T, Range range, int thread) {
    const LaneSorter<Key> sorter(work_.in(scratch, thread), lanes_.length);
    for (int64_t lane = range.begin; lane < range.end; ++lane) {
      sorter.load(static_cast<const T*>(x) + lanes_.start_of(lane, lanes_.length), lanes_.inner, descending_);
      const auto* entries = sorter.find({first_ranks[lane * step], first_ranks[lane * step] + count_});
      int64_t* to = positions + lanes_.start_of(lane, count_);
      for (int64_t k = 0; k < count_; ++k) to[k * lanes_.inner] = entries[k].position;
    }
  };
  const double cycles = 2 * lanes_.elements() + 20 * static_cast<double>(lanes_.count() * (count_ + 4));
  cpu_.split(lanes_.count(), cycles, [&](Range range, int thread) {
    if (has_short_keys()) return run_lanes(int32_t{}, float{}, range, thread);
    with_wide_type(lanes_.dtype, [&](auto number) { run_lanes(int64_t{}, number, range, thread); });
  });
}

}  // namespace kiln::kernels
