#include "worker/agent/core/loss_history.h"

#include <absl/algorithm/container.h>

#include <algorithm>

#include "common/snapshots.h"

namespace rollcall::agent {

bool LossHistory::Pass::WentThrough(const v1::SnapshotId& snapshot) const {
  const bool took = snapshot.run() == run && snapshot.generation() == generation;
  return snapshot.step() > 0 && (took || snapshot == restored);
}

Losses LossHistory::Pass::After(uint64_t step, uint32_t rank) const {
  const auto found = by_rank.find(rank);
  if (found == by_rank.end()) return {};
  const Losses all = found->second;
  const Losses valid(all.begin(),
                     std::ranges::lower_bound(all, first_changed_step, {}, &Loss::step));
  return {std::ranges::upper_bound(valid, step, {}, &Loss::step), valid.end()};
}

void LossHistory::Pass::Trim(std::vector<Loss>& losses, const Restorable& restorable) const {
  const uint64_t first_of_latest = losses[losses.size() - kLatest].step;
  std::erase_if(losses, [&](const Loss& loss) {
    return loss.step < first_of_latest &&
           absl::c_none_of(restorable, [&](const v1::SnapshotId& snapshot) {
             return WentThrough(snapshot) && loss.step > snapshot.step() &&
                    loss.step - snapshot.step() <= kStepsAfterSnapshot;
           });
  });
}

void LossHistory::Begin(const v1::Assignment& assignment, const Restorable& restorable) {
  // The newest pass may still get losses, from ranks that are being ended.
  const uint32_t newest = passes_.empty() ? 0 : passes_.back().generation;
  std::erase_if(passes_, [&](const Pass& pass) {
    return pass.run != assignment.run() || (pass.by_rank.empty() && pass.generation != newest) ||
           absl::c_none_of(restorable, std::bind_front(&Pass::WentThrough, &pass));
  });
  // Comparisons need the first pass and the latest replay, so one from the middle is given up.
  if (passes_.size() == kMostPasses) passes_.erase(passes_.begin() + kMostPasses / 2);
  const uint64_t changed = assignment.snapshots().first_changed_step();
  for (Pass& pass : passes_) {
    if (changed != 0) pass.first_changed_step = std::min(pass.first_changed_step, changed);
  }
  passes_.push_back({.run = assignment.run(),
                     .generation = assignment.generation().number(),
                     .world_size = assignment.world_size(),
                     .restored = assignment.snapshots().restore().id()});
}

void LossHistory::Add(uint32_t generation, uint32_t rank, const v1::StepLosses& losses,
                      const Restorable& restorable) {
  const auto pass = std::ranges::find(passes_, generation, &Pass::generation);
  if (pass == passes_.end()) return;
  std::vector<Loss>& kept = pass->by_rank[rank];
  for (int i = 0; i < std::min(losses.steps_size(), losses.values_size()); ++i) {
    if (kept.empty() || losses.steps(i) > kept.back().step)
      kept.push_back({losses.steps(i), losses.values(i)});
  }
  // Waiting for twice the latest keeps the cost of trimming constant for each loss.
  if (kept.size() > 2 * kLatest + restorable.size() * kStepsAfterSnapshot)
    pass->Trim(kept, restorable);
}

Losses LossHistory::Current(uint32_t rank) const {
  return passes_.empty() ? Losses() : passes_.back().After(passes_.back().restored.step(), rank);
}

std::vector<Losses> LossHistory::Earlier(uint32_t rank) const {
  std::vector<Losses> earlier;
  for (const Pass& pass : passes_) {
    const Pass& current = passes_.back();
    if (&pass == &current || pass.world_size != current.world_size ||
        !pass.WentThrough(current.restored)) {
      continue;
    }
    if (const Losses losses = pass.After(current.restored.step(), rank); !losses.empty())
      earlier.push_back(losses);
  }
  return earlier;
}

}  // namespace rollcall::agent
