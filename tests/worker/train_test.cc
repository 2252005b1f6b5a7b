#include <set>

#include "common/random.h"
#include "tests/support.h"
#include "worker/train/idx.h"
#include "worker/train/model.h"

namespace rollcall::train {
namespace {

Batch Samples(size_t begin, size_t end) {
  const auto data = Must(Dataset::Load(kSyntheticData, Part::kTraining));
  Batch batch;
  for (size_t i = begin; i < end; ++i) data->Append(i, batch);
  return batch;
}

std::span<float> Values(Buffer buffer) { return {static_cast<float*>(buffer.data), buffer.count}; }

class ModelTest : public ::testing::Test {
 protected:
  ModelTest() { Must(model_.Initialize(3)); }

  std::vector<float> Gradients(const Batch& batch, float scale) {
    Must(model_.Forward(batch, scale));
    Must(model_.Backward());
    return {Values(model_.gradients()).begin(), Values(model_.gradients()).end()};
  }

  std::unique_ptr<Device> device_ = MakeCpuDevice();
  Model model_ = Must(Model::Make(*device_, {.filters = 3, .hidden = 8}));
};

TEST_F(ModelTest, GradientsMatchFiniteDifferences) {
  const Batch batch = Samples(0, 4);
  Gradients(batch, 1);
  const std::vector<Tensor> gradients = model_.Tensors(model_.gradients());
  const std::vector<Tensor> weights = model_.Tensors(model_.weights());
  SeededRandom random(1);
  constexpr float kStep = 2e-4F;
  for (size_t t = 0; t < weights.size(); ++t) {
    double largest = 0;
    for (int sample = 0; sample < 20; ++sample) {
      const size_t i = random.Below(weights[t].buffer.count);
      float& weight = Values(weights[t].buffer)[i];
      const float original = std::exchange(weight, weight + kStep);
      const double above = Must(model_.Forward(batch, 1)).loss_sum;
      weight = original - kStep;
      const double slope = (above - Must(model_.Forward(batch, 1)).loss_sum) / (2 * kStep);
      weight = original;
      largest = std::max(largest, std::abs(slope));
      EXPECT_NEAR(Values(gradients[t].buffer)[i], slope, 0.005 + 0.03 * std::abs(slope))
          << weights[t].name << " " << i;
    }
    EXPECT_GT(largest, 0.02) << weights[t].name;
  }
}

TEST_F(ModelTest, UnevenPartsAddUpToTheWholeBatch) {
  const std::vector<float> whole = Gradients(Samples(0, 12), 1.0F / 12);
  const std::vector<float> first = Gradients(Samples(0, 5), 1.0F / 12);
  const std::vector<float> second = Gradients(Samples(5, 12), 1.0F / 12);
  for (size_t i = 0; i < whole.size(); ++i) ASSERT_NEAR(first[i] + second[i], whole[i], 1e-5) << i;
}

TEST(Update, RoundsEachOperationByItself) {
  SeededRandom random(2);
  std::vector<float> gradients(1001);
  for (float& value : gradients) value = random.Uniform() - 0.5F;
  std::vector<float> velocities(gradients.rbegin(), gradients.rend());
  std::vector<float> weights = gradients;
  Must(MakeCpuDevice()->Run(
      Update{1001, 0.05F, 0.9F, gradients.data(), velocities.data(), weights.data()}));
  for (size_t i = 0; i < weights.size(); ++i) {
    const volatile float decayed = 0.9F * gradients[1000 - i];
    const volatile float change = 0.05F * (decayed + gradients[i]);
    ASSERT_EQ(weights[i], gradients[i] - change) << i;
  }
}

TEST(SampleOrder, TakesEachSampleOnceAnEpochWhateverCameBefore) {
  SampleOrder order(5, 100);
  std::set<size_t> seen;
  for (uint64_t position = 100; position < 200; ++position) seen.insert(order.At(position));
  EXPECT_THAT(seen, SizeIs(100));
  EXPECT_EQ(order.At(42), SampleOrder(5, 100).At(42));
}

TEST(Idx, NamesWhatIsWrong) {
  const std::string file(
      "\0\0\x08\x01\0\0\0\x03"
      "abc",
      11);
  EXPECT_EQ(Must(ParseIdx(file)).values, "abc");
  EXPECT_THAT(ErrorOf(ParseIdx(file.substr(0, 10))), HasSubstr("short"));
  EXPECT_THAT(ErrorOf(ParseIdx(file.substr(0, 6))), HasSubstr("short"));
  EXPECT_THAT(ErrorOf(ParseIdx(file + "d")), HasSubstr("corrupt"));
  EXPECT_THAT(ErrorOf(ParseIdx("<html>")), HasSubstr("not an IDX"));
  EXPECT_THAT(ErrorOf(ParseIdx("\x1f\x8b cut short")), HasSubstr("gzip"));
}

}  // namespace
}  // namespace rollcall::train
