#include "worker/rank/roll_call.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace rollcall::rank {
namespace {

constexpr size_t kMostOddRanks = 16;

bool AllEqual(const std::vector<uint64_t>& values) {
  return std::adjacent_find(values.begin(), values.end(), std::not_equal_to()) == values.end();
}

std::vector<int> RanksOtherThan(std::optional<uint64_t> usual,
                                const std::vector<uint64_t>& values) {
  std::vector<int> ranks;
  for (size_t rank = 0; usual && rank < values.size() && ranks.size() < kMostOddRanks; ++rank) {
    if (values[rank] != *usual) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

}  // namespace

std::optional<uint64_t> Majority(const std::vector<uint64_t>& values) {
  std::map<uint64_t, size_t> counts;
  for (const uint64_t value : values) {
    if (2 * ++counts[value] > values.size()) return value;
  }
  return std::nullopt;
}

Tally CountAnswers(const std::vector<Answer>& answers, uint64_t step) {
  Tally tally;
  uint64_t samples = 0;
  std::vector<uint64_t> signatures;
  std::vector<uint64_t> finite;
  for (const Answer& answer : answers) {
    tally.mean_loss += answer.loss_sum;
    tally.stop = tally.stop || answer.stop != 0;
    samples += answer.samples;
    signatures.push_back(answer.signature);
    finite.push_back(std::isfinite(answer.loss_sum) ? 1 : 0);
  }
  tally.mean_loss /= static_cast<double>(std::max<uint64_t>(samples, 1));
  if (!AllEqual(signatures)) {
    tally.failure = {Failure::Kind::kMismatch,
                     fmt::format("Ranks called different collectives in step {}", step),
                     RanksOtherThan(Majority(signatures), signatures)};
  } else if (!std::isfinite(tally.mean_loss)) {
    const size_t bad = std::count(finite.begin(), finite.end(), 0);
    tally.failure = {Failure::Kind::kNotFinite,
                     fmt::format("The loss is not finite at step {}, on {} of {} ranks", step, bad,
                                 answers.size())};
    // Unlike two digests, a finite and an infinite loss need no third to say which is wrong.
    if (2 * bad <= answers.size()) tally.failure->odd_ranks = RanksOtherThan(1, finite);
  }
  return tally;
}

std::optional<Failure> CompareDigests(const std::vector<uint64_t>& digests, uint64_t step) {
  if (AllEqual(digests)) return std::nullopt;
  return Failure{Failure::Kind::kDiverged,
                 fmt::format("The replicas' weights differ at step {}", step),
                 RanksOtherThan(Majority(digests), digests)};
}

}  // namespace rollcall::rank
