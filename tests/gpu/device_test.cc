// The model on a GPU against the model on the CPU.
#include "tests/support.h"
#include "worker/cuda/probe.h"
#include "worker/train/model.h"

namespace rollcall::train {
namespace {

struct Result {
  std::vector<double> losses;
  std::vector<float> gradients;
  std::vector<float> weights;
};

std::vector<float> Fetch(Device& device, Buffer buffer) {
  std::vector<float> values(buffer.count);
  Must(device.Download(values, static_cast<const float*>(buffer.data)));
  return values;
}

Result TrainOn(Device& device, ModelShape shape) {
  const auto data = Must(Dataset::Load(kSyntheticData, Part::kTraining));
  Model model = Must(Model::Make(device, shape));
  Must(model.Initialize(7));
  Result result;
  size_t next = 0;
  for (const size_t samples : {5, 16, 3}) {
    Batch batch;
    while (batch.labels.size() < samples) data->Append(next++, batch);
    result.losses.push_back(
        Must(model.Forward(batch, 1.0F / static_cast<float>(samples))).loss_sum);
    Must(model.Backward());
    if (result.gradients.empty()) result.gradients = Fetch(device, model.gradients());
    Must(model.Step(0.01F, 0.9F));
  }
  result.weights = Fetch(device, model.weights());
  return result;
}

// As a whole, since rounding can put a single unit on the other side of its ReLU.
template <typename T>
double RelativeDistance(const std::vector<T>& a, const std::vector<T>& b) {
  double distance = 0;
  double length = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    distance += std::pow(a[i] - b.at(i), 2);
    length += std::pow(a[i], 2);
  }
  return std::sqrt(distance / length);
}

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const DriverProbe probe = ProbeDriver();
    if (probe.gpus.empty()) GTEST_SKIP() << ExplainNoGpu(probe);
    gpu_ = Must(MakeGpuDevice(0));
  }

  std::unique_ptr<Device> gpu_;
};

TEST_F(GpuTest, AgreesWithTheCpu) {
  for (const ModelShape shape : {ModelShape{3, 7}, ModelShape()}) {
    const Result cpu = TrainOn(*MakeCpuDevice(), shape);
    const Result gpu = TrainOn(*gpu_, shape);
    EXPECT_LT(RelativeDistance(cpu.losses, gpu.losses), 1e-4);
    EXPECT_LT(RelativeDistance(cpu.gradients, gpu.gradients), 1e-3);
    EXPECT_LT(RelativeDistance(cpu.weights, gpu.weights), 1e-4);
  }
}

TEST_F(GpuTest, GivesTheSameBitsTwice) {
  EXPECT_TRUE(TrainOn(*gpu_, {4, 16}).weights == TrainOn(*gpu_, {4, 16}).weights);
}

}  // namespace
}  // namespace rollcall::train
