#include "common/explain/python_stack.h"

#include "tests/support.h"

namespace rollcall {
namespace {

constexpr const char* kWorker =
    "_worker_loop at /e/site-packages/torch/utils/data/_utils/worker.py:3\n"
    "run at /usr/lib/python3.11/multiprocessing/process.py:108\n"
    "train at /code/train.py:44\n";

TEST(PythonStack, NamesWhatTheRankWaitsFor) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", ""},
      {"_save at /e/site-packages/torch/serialization.py:2\n"
       "save at /e/site-packages/torch/serialization.py:9\n"
       "_save_checkpoint at /e/site-packages/transformers/trainer.py:7\n",
       ", saving a checkpoint (save at torch/serialization.py:9)"},
      {"<module> at /e/site-packages/pandas/io.py:2\n(import)\n", ", importing pandas/io.py:2"},
      {"backend_compile at /e/site-packages/jax/_src/compiler.py:2\n", ", compiling"},
      {"recv_into at /usr/lib/python3.11/ssl.py:2\n", ", waiting for the network"},
      {"poll at /e/site-packages/filelock/_api.py:2\n", ", inside poll at filelock/_api.py:2"},
  };
  for (const auto& [inner, activity] : cases)
    EXPECT_EQ(DescribePlace(inner + "main at /code/train.py:9\n"), "main at train.py:9" + activity);
}

TEST(PythonStack, FollowsALoaderToTheWorkerThatIsLoading) {
  const std::string idle = std::string("get at /usr/lib/python3.11/queues.py:1\n") + kWorker;
  const std::string busy = std::string("read at /code/data.py:12\n") + kWorker;
  const std::string stack =
      "_try_get_data at /e/site-packages/torch/utils/data/dataloader.py:5\n"
      "train at /code/train.py:44\n" +
      DescribeChildren({{"python", idle}, {"python", busy}, {"python", idle}});
  EXPECT_THAT(stack, testing::HasSubstr("loader worker (2 alike):\n  get at"));
  EXPECT_EQ(
      DescribePlace(stack),
      "train at train.py:44, waiting for its loader's worker, which is in read at data.py:12");
}

TEST(PythonStack, CodeThatALibraryCallsBackIsNotThatLibrarysWait) {
  EXPECT_EQ(KindOfActivity("hook at /code/train.py:3\n"
                           "backward at /e/site-packages/torch/autograd/__init__.py:1\n"),
            v1::Activity::OTHER);
}

TEST(PythonStack, TellsComputingFromAWaitForTheGpu) {
  const std::string own = "score at /code/train.py:3\n";
  EXPECT_EQ(KindOfActivity("sort at /e/site-packages/numpy/core.py:1\n" + own),
            v1::Activity::COMPUTE);
  EXPECT_EQ(KindOfActivity("synchronize at /e/site-packages/torch/cuda/__init__.py:1\n" + own),
            v1::Activity::OTHER);
}

TEST(PythonStack, ReadsTheLastTracebackAndFoldsImports) {
  const std::string text =
      "Stack (most recent call first):\n  File \"old.py\", line 1 in stale\n"
      "Stack (most recent call first):\n  File \"/a b/x.py\", line 3 in <module>\n"
      "  File \"<frozen importlib._bootstrap>\", line 241 in _call_with_frames_removed\n"
      "  File \"/usr/share/rollcall/python/rollcall/_imports.py\", line 5 in execute_and_hook\n"
      "  File \"<frozen importlib._bootstrap>\", line 1178 in _find_and_load\n"
      "  File \"train.py\", line 1 in <module>\n  File \"cut";
  EXPECT_EQ(FoldStack(ReadFaulthandler(text)),
            "<module> at /a b/x.py:3\n(import)\n<module> at train.py:1\n");
}

}  // namespace
}  // namespace rollcall
