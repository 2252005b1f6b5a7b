#include "worker/train/trainer.h"

#include <fmt/format.h>

#include <future>

#include "common/status.h"
#include "worker/rank/gpu_choice.h"
#include "worker/train/reporter.h"

namespace rollcall::train {
namespace {

constexpr absl::Duration kLoadBudget = absl::Minutes(10);
constexpr absl::Duration kEvaluationBudget = absl::Minutes(10);

using PendingData = std::shared_future<absl::StatusOr<std::unique_ptr<Dataset>>>;

// Sets options.job.gpu if the choice is a GPU.
absl::StatusOr<std::unique_ptr<Device>> ChooseDevice(Options& options, Reporter& reporter) {
  absl::StatusOr<std::unique_ptr<Device>> gpu;
  const auto open = [&](int ordinal) { return (gpu = MakeGpuDevice(ordinal)).status(); };
  ASSIGN_OR_RETURN(const rank::GpuChoice choice, rank::ChooseGpu(options.device, open));
  options.job.gpu = choice.ordinal;
  if (choice.ordinal) {
    reporter.Say("training on " + (*gpu)->name());
    return gpu;
  }
  if (!choice.obstacle.empty()) reporter.Say("training on the CPU, because " + choice.obstacle);
  return MakeCpuDevice();
}

class Trainer {
 public:
  Trainer(const Options& options, Job& job, Model& model, Reporter& reporter, PendingData training,
          PendingData test)
      : options_(options),
        job_(job),
        model_(model),
        reporter_(reporter),
        training_(std::move(training)),
        test_(std::move(test)) {}

  absl::Status RunGeneration() {
    ASSIGN_OR_RETURN(const Dataset* data, Await(training_));
    const uint64_t global_batch = options_.batch * job_.full_world_size();
    const uint64_t steps =
        options_.steps.value_or(std::max<uint64_t>(data->size() / global_batch, 1));
    SampleOrder order(options_.seed, data->size());
    while (job_.step() < steps && !job_.stopping()) {
      // A broken test set should end the job now, and not after the last step.
      if (test_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
        RETURN_IF_ERROR(test_.get().status());
      ASSIGN_OR_RETURN(const double loss, Step(*data, order, global_batch));
      reporter_.Step(job_, steps, loss);
    }
    return job_.stopping() ? absl::OkStatus() : Evaluate();
  }

 private:
  absl::StatusOr<const Dataset*> Await(const PendingData& pending) {
    const Job::Phase phase = job_.BeginPhase("loading data", kLoadBudget);
    RETURN_IF_ERROR(pending.get().status());
    return pending.get()->get();
  }

  absl::StatusOr<double> Step(const Dataset& data, SampleOrder& order, uint64_t global_batch) {
    const auto [begin, end] = ShareOf(global_batch, job_.rank(), job_.world_size());
    // In a group with more ranks than samples, a rank with none adds a gradient of zero.
    const float weight = begin == end ? 0 : 1;
    Clear();
    for (uint64_t i = begin; i < std::max(end, begin + 1); ++i) {
      data.Append(order.At(job_.step() * global_batch + i), batch_);
    }
    ASSIGN_OR_RETURN(const Score score,
                     model_.Forward(batch_, weight / static_cast<float>(global_batch)));
    RETURN_IF_ERROR(model_.Backward());
    RETURN_IF_ERROR(job_.AllReduce(model_.gradients()));
    return job_.Commit(weight * score.loss_sum, end - begin,
                       [&] { return model_.Step(options_.rate, options_.momentum); });
  }

  absl::Status Evaluate() {
    ASSIGN_OR_RETURN(const Dataset* data, Await(test_));
    const Job::Phase phase = job_.BeginPhase("evaluation", kEvaluationBudget);
    int64_t correct = 0;
    for (auto [next, end] = ShareOf(data->size(), job_.rank(), job_.world_size());
         next < end && !job_.interrupted();) {
      Clear();
      while (next < end && batch_.labels.size() < options_.batch) data->Append(next++, batch_);
      ASSIGN_OR_RETURN(const Score score, model_.Forward(batch_, 0));
      correct += score.correct;
    }
    ASSIGN_OR_RETURN(const std::string digest, model_.WeightsSha256());
    RETURN_IF_ERROR(job_.AllReduce(BufferOf(&correct, 1)));
    reporter_.Result(job_, static_cast<double>(correct) / static_cast<double>(data->size()),
                     digest);
    return absl::OkStatus();
  }

  void Clear() {
    batch_.images.clear();
    batch_.labels.clear();
  }

  const Options& options_;
  Job& job_;
  Model& model_;
  Reporter& reporter_;
  const PendingData training_;
  const PendingData test_;
  Batch batch_;
};

}  // namespace

absl::Status Train(Options options) {
  RETURN_IF_ERROR(Dataset::Find(options.data));
  ASSIGN_OR_RETURN(Reporter reporter, Reporter::Open(options.trace));
  // The data loads while the rank joins and gets its state. The test set is not needed as soon.
  const PendingData training =
      std::async(std::launch::async, Dataset::Load, options.data, Part::kTraining);
  const PendingData test = std::async(std::launch::async, [training, source = options.data] {
    training.wait();
    return Dataset::Load(source, Part::kTest);
  });
  if (options.device != "cuda") RETURN_IF_ERROR(WarmUpCpu());
  RETURN_IF_ERROR(Job::StandBy());
  ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, ChooseDevice(options, reporter));
  if (options.data == kSyntheticData)
    reporter.Say("the data is synthetic: generated patterns, not a real data set");
  ASSIGN_OR_RETURN(Model model, Model::Make(*device, options.shape));
  ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, Job::Join(options.job));

  Trainer trainer(options, *job, model, reporter, training, test);
  return job->Run({.model = model.Tensors(model.weights()),
                   .optimizer = model.Tensors(model.velocities()),
                   .settings = {{"--seed", fmt::to_string(options.seed)},
                                {"--batch", fmt::to_string(options.batch)},
                                {"--lr", fmt::to_string(options.rate)},
                                {"--momentum", fmt::to_string(options.momentum)}},
                   .initialize = [&] { return model.Initialize(options.seed); }},
                  [&] { return trainer.RunGeneration(); });
}

}  // namespace rollcall::train
