#include "worker/snapshot/store/export.h"

#include "common/os/files.h"
#include "tests/support.h"
#include "tests/worker/parts_in_text.h"
#include "worker/checkpoint/safetensors.h"

namespace rollcall::snapshot {
namespace {

// One rank's tensor "w", of one byte to an element.
struct Piece {
  std::string bytes;
  std::string shape;
  // The fields that say where it lies in the whole.
  std::string place;
  // Further fields of the index.
  std::string more;

  std::string File() const {
    const std::string index =
        R"({"weights":{"model":{"w":{"tensor":"w")" + place + "}}}" + more + "}";
    const std::string header = fmt::format(
        R"({{"w":{{"dtype":"U8","shape":{0},"data_offsets":[0,{1}]}},"index":{{"data_offsets":[{1},{2}]}}}})",
        shape, bytes.size(), bytes.size() + index.size());
    return checkpoint::FrameSafetensorsHeader(header) + bytes + index;
  }
};

void Save(const std::string& folder, uint64_t step, const std::vector<Piece>& pieces) {
  v1::Snapshot snapshot;
  snapshot.mutable_id()->set_step(step);
  snapshot.set_world_size(static_cast<uint32_t>(pieces.size()));
  snapshot.set_task_count(1);
  snapshot.set_sharded(true);
  Must(SaveParts({folder}, snapshot, [&](Part part) { return pieces[std::max(part, 0)].File(); }));
}

absl::Status Export(const ExportOptions& options) {
  return ExportWeights(options, [](auto&) {}).status();
}

// Gives the exported file.
absl::StatusOr<std::string> Exported(const std::vector<Piece>& pieces) {
  const TemporaryFolder root;
  Save(root / "saved", 1, pieces);
  RETURN_IF_ERROR(Export({root / "saved", root / "out.safetensors"}));
  return Contents(root / "out.safetensors");
}

Piece Pretrained(const std::string& description) {
  return {"abcd", "[4]", "", R"(,"pretrained":{"model":)" + description + "}"};
}

TEST(Export, JoinsShardsAndTakesRankZerosBuffer) {
  EXPECT_THAT(Must(Exported({{"ad", "[2,1]", R"(,"shape":[2,3],"offset":[0,0])"},
                             {"bcef", "[2,2]", R"(,"shape":[2,3],"offset":[0,1])"},
                             {"", "[2,0]", R"(,"shape":[2,3],"offset":[0,3])"}})),
              ::testing::EndsWith("abcdef"));
  EXPECT_THAT(Must(Exported({{"ab", "[2]", ""}, {"cde", "[3]", ""}, {"f", "[1]", ""}})),
              ::testing::EndsWith("ab"));
}

TEST(Export, JoinsTheStackedShardsOfProcessesThatHaveSeveralDevices) {
  EXPECT_THAT(Must(Exported({{"acbd", "[2,2,1]", R"(,"shape":[4,2],"offsets":[[0,0],[0,1]])"},
                             {"eg", "[2,1]", R"(,"shape":[4,2],"offsets":[[2,0]])"},
                             {"egfh", "[2,2,1]", R"(,"shape":[4,2],"offsets":[[2,0],[2,1]])"}})),
              ::testing::EndsWith("abcdefgh"));
  EXPECT_FALSE(Exported({{"ab", "[2]", R"(,"shape":[4],"offsets":[[0],[2]])"}}).ok());
  EXPECT_FALSE(Exported({{"", "[0,2]", R"(,"shape":[2],"offsets":[])"}}).ok());
  EXPECT_FALSE(Exported({{"ab", "[2]", R"(,"shape":[2],"offsets":)" + NestedJson()}}).ok());
}

TEST(Export, RefusesShardsThatDoNotAgree) {
  constexpr auto kFailed = absl::StatusCode::kUnavailable;
  const Piece last{"cd", "[2]", R"(,"shape":[4],"offset":[2])"};
  EXPECT_THAT(ErrorOf(Exported({{"ab", "[2]", R"(,"shape":[99],"offset":[90])"}, last}), kFailed),
              HasSubstr("w differs between ranks"));
  EXPECT_THAT(ErrorOf(Exported({{"a", "[2]", R"(,"shape":[4],"offset":[0])"}, last}), kFailed),
              HasSubstr("does not fit its shape"));
}

TEST(Export, TakesDeeplyNestedJson) {
  const std::string nest = NestedJson();
  EXPECT_THAT(Must(Exported({{"ab", "[2]", R"(,"unknown":)" + nest}})), ::testing::EndsWith("ab"));
  EXPECT_FALSE(Exported({{"ab", nest, ""}}).ok());
  EXPECT_FALSE(Exported({{"ab", "[2]", R"(,"offset":)" + nest}}).ok());
}

TEST(Export, JoinsFlatShardsWithoutTheirPaddingOrTheirNeighbours) {
  const std::string file = Must(Exported({{"..abcd", "[6]", R"(,"shape":[2,3],"flat":[0,4,2])"},
                                          {"ef....", "[6]", R"(,"shape":[2,3],"flat":[4,2,0])"},
                                          {"......", "[6]", R"(,"shape":[2,3],"flat":[0,0,0])"}}));
  EXPECT_THAT(file, ::testing::EndsWith("abcdef"));
  EXPECT_THAT(file, HasSubstr(R"("shape":[2,3])"));
  EXPECT_FALSE(Exported({{"ab", "[2]", R"(,"shape":[2],"flat":[0,2,1])"}}).ok());
  EXPECT_FALSE(Exported({{"ab", "[2]", R"(,"shape":[3],"flat":[0,2,0])"}}).ok());
}

TEST(Export, NamesATypeThatAPartHasOnlyAsBytes) {
  EXPECT_THAT(Must(Exported({{"abcd", "[2,2]", R"(,"bytes_of":"float4_e2m1fn_x2")"}})),
              HasSubstr(R"("dtype":"F4","shape":[2,4])"));
  EXPECT_THAT(Message(Exported({{"abcd", "[4]", R"(,"bytes_of":"complex32")"}}).status()),
              HasSubstr("w is of type complex32, which safetensors does not have"));
}

TEST(Export, WritesAFolderInShardsAndOnlyTheFilesThatItKnows) {
  const TemporaryFolder root;
  Save(root / "saved", 1,
       {Pretrained(R"({"files":{"config.json":"{}","../run.sh":""},"names":{"a":"w","b":"w"}})")});
  Must(Export({.source = root / "saved", .target = root / "out", .most_file_bytes = 7}));
  EXPECT_THAT(Must(ListFolder(root / "out")),
              ElementsAre("config.json", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", "model.safetensors.index.json"));
  EXPECT_THAT(Contents(root / "out/model.safetensors.index.json"),
              HasSubstr(R"("b": "model-00002-of-00002.safetensors")"));
  EXPECT_THAT(Must(ListFolder(root.path())), ElementsAre("out", "saved"));

  EXPECT_THAT(ErrorOf(Export({root / "saved", root / "out"})), HasSubstr("not an empty folder"));
  EXPECT_THAT(Must(ListFolder(root / "out")), SizeIs(4));
}

TEST(Export, WritesAnAdapterOrSaysWhyItCannot) {
  const TemporaryFolder root;
  Save(root / "saved", 1,
       {Pretrained(R"({"files":{"adapter_config.json":""},"names":{"a":"w"}})")});
  Save(root / "saved", 2, {Pretrained(R"({"obstacle":"it must be computed"})")});
  EXPECT_THAT(Message(Export({root / "saved", root / "out"})), HasSubstr("it must be computed"));
  EXPECT_THAT(ErrorOf(Export({.source = root / "saved", .target = root / "out", .step = 3})),
              HasSubstr("no checkpoint of step 3, only of 2 and 1"));
  Must(Export({.source = root / "saved", .target = root / "out", .step = 1}));
  EXPECT_THAT(Must(ListFolder(root / "out")),
              ElementsAre("adapter_config.json", "adapter_model.safetensors"));
}

}  // namespace
}  // namespace rollcall::snapshot
