#include "generate/sampling.h"

#include <algorithm>
#include <cmath>

#include "core/format.h"

namespace kiln::generation {
namespace {

// Visits each score that is NaN or above `floor`, which the visit may raise. Few are, and the test of a block
// vectorises.
template <class Visit>
void for_each_above(std::span<const float> scores, const float& floor, Visit visit) {
  constexpr int64_t kBlock = 32;
  for (int64_t first = 0; first < std::ssize(scores); first += kBlock) {
    const int64_t end = std::min(first + kBlock, std::ssize(scores));
    if (end - first == kBlock) {
      int below = 0;
      for (int64_t i = 0; i < kBlock; ++i) below += scores[first + i] <= floor ? 1 : 0;
      if (below == kBlock) continue;
    }
    for (int64_t token = first; token < end; ++token) {
      if (!(scores[token] <= floor)) visit(token);
    }
  }
}

void require_finite(float score) {
  require(std::isfinite(score), "The model's highest score is {}, so no token can be chosen.", score);
}

// The tokens that may still be drawn. Their chances add up to one.
class Candidates {
 public:
  Candidates(std::span<const float> scores, const Settings& settings) {
    const double best = scores[best_token(scores)];
    float floor = -INFINITY;
    if (settings.top_k > 0 && settings.top_k < std::ssize(scores))
      floor = std::nextafter(scores[best_tokens(scores, settings.top_k).back()], floor);  // ties stay in
    for_each_above(scores, floor, [&](int64_t token) {
      list_.push_back({token, std::exp((scores[token] - best) / settings.temperature)});
    });
    keep_from(std::numeric_limits<double>::min());
  }

  double highest() const { return std::ranges::max(list_, {}, &Candidate::chance).chance; }

  double entropy() const {
    double sum = 0;
    for (const Candidate& candidate : list_) sum -= candidate.chance * std::log(candidate.chance);
    return sum;
  }

  /// The likeliest always stays.
  void keep_from(double least) {
    drop_below(least);
    normalize();
  }

  void keep_likeliest(double mass) {
    drop_below((1 - mass) / static_cast<double>(list_.size()));  // together these lie outside, and need no sorting
    keep_nucleus(mass, [](double chance) { return -chance; });
  }

  /// The fewest of lowest rank that have this much of the probability.
  template <class Rank>
  void keep_nucleus(double mass, Rank rank) {
    for (Candidate& candidate : list_) candidate.rank = rank(candidate.chance);
    std::ranges::stable_sort(list_, {}, &Candidate::rank);
    size_t count = 0;
    for (double sum = 0; count < list_.size() && sum < mass; ++count) sum += list_[count].chance;
    list_.resize(count);
    normalize();
  }

  int64_t draw(double uniform) const {
    for (const Candidate& candidate : list_) {
      uniform -= candidate.chance;
      if (uniform < 0) return candidate.token;
    }
    return list_.back().token;
  }

 private:
  struct Candidate {
    int64_t token;
    double chance;
    double rank;
  };

  void drop_below(double least) {
    least = std::min(least, highest());
    std::erase_if(list_, [&](const Candidate& candidate) { return candidate.chance < least; });
  }

  void normalize() {
    double sum = 0;
    for (const Candidate& candidate : list_) sum += candidate.chance;
    for (Candidate& candidate : list_) candidate.chance /= sum;
  }

  std::vector<Candidate> list_;
};

}  // namespace

int64_t best_token(std::span<const float> scores) {
  int64_t best = 0;
  float highest = -INFINITY;
  for_each_above(scores, highest, [&](int64_t token) {
    best = token;
    highest = scores[token];
    require_finite(highest);
  });
  require_finite(highest);
  return best;
}

Tokens best_tokens(std::span<const float> scores, int64_t count) {
  const auto is_better = [&](int64_t a, int64_t b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  };
  Tokens heap;
  float floor = -INFINITY;
  for_each_above(scores, floor, [&](int64_t token) {
    require_finite(scores[token]);
    if (std::ssize(heap) == count) {
      std::ranges::pop_heap(heap, is_better);
      heap.pop_back();
    }
    heap.push_back(token);
    std::ranges::push_heap(heap, is_better);
    if (std::ssize(heap) == count) floor = scores[heap.front()];
  });
  if (heap.empty()) require_finite(floor);
  std::ranges::sort_heap(heap, is_better);
  return heap;
}

float log_sum_exp(std::span<const float> scores) {
  float highest = -INFINITY;
  for_each_above(scores, highest, [&](int64_t token) { highest = std::max(highest, scores[token]); });
  if (std::isinf(highest)) return highest;
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - highest);
  return highest + static_cast<float>(std::log(sum));
}

void log_softmax(std::span<float> scores) {
  const float total = log_sum_exp(scores);
  for (float& score : scores) score -= total;
}

int64_t sample(std::span<const float> scores, const Settings& settings, double uniform) {
  Candidates candidates(scores, settings);
  if (settings.top_p < 1) candidates.keep_likeliest(settings.top_p);
  if (settings.min_p > 0) candidates.keep_from(settings.min_p * candidates.highest());
  if (settings.typical_p < 1) {
    const double entropy = candidates.entropy();
    candidates.keep_nucleus(settings.typical_p, [&](double chance) { return std::fabs(std::log(chance) + entropy); });
  }
  if (const double epsilon = settings.epsilon_cutoff; epsilon > 0 && epsilon < 1) candidates.keep_from(epsilon);
  if (const double eta = settings.eta_cutoff; eta > 0 && eta < 1)
    candidates.keep_from(std::min(eta, std::sqrt(eta) * std::exp(-candidates.entropy())));
  return candidates.draw(uniform);
}

}  // namespace kiln::generation
