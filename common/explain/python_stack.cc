#include "common/explain/python_stack.h"

#include <absl/algorithm/container.h>
#include <fmt/format.h>

#include <array>
#include <map>
#include <span>

#include "common/text.h"

namespace rollcall {
namespace {

using Kind = v1::Activity::Kind;

constexpr std::string_view kImportLine = "(import)";
constexpr std::string_view kLoaderWorker = "loader worker";

struct Frame {
  std::string_view function;
  // With its line, as "/code/train.py:29". Empty for an import.
  std::string_view file;

  bool IsOwn() const {
    constexpr std::array kForeign = {"-packages/", "/lib/python", "<frozen", "/share/rollcall/",
                                     "__autograph_generated_"};
    return !file.empty() &&
           absl::c_none_of(kForeign, [&](auto part) { return Contains(file, part); });
  }

  // A library's file keeps its path within the package, since its name alone says little.
  std::string_view ShortFile() const {
    constexpr std::string_view kPackages = "-packages/";
    const size_t packages = file.rfind(kPackages);
    return file.substr(packages != std::string_view::npos ? packages + kPackages.size()
                                                          : file.rfind('/') + 1);
  }
  std::string Name() const { return fmt::format("{} at {}", function, ShortFile()); }
};

struct Process {
  // Empty for the rank itself.
  std::string_view heading;
  std::vector<Frame> frames;

  // frames.size() if there is none.
  size_t FirstOwn() const {
    return absl::c_find_if(frames, std::mem_fn(&Frame::IsOwn)) - frames.begin();
  }
};

// The first is the rank.
std::vector<Process> Parse(std::string_view stack) {
  std::vector<Process> processes(1);
  for (const std::string_view padded : Split(stack, '\n')) {
    const std::string_view line = Trim(padded);
    if (line.ends_with(':')) {
      processes.push_back({line.substr(0, line.size() - 1)});
    } else if (const size_t at = line.find(" at "); at != std::string_view::npos) {
      processes.back().frames.push_back({line.substr(0, at), line.substr(at + 4)});
    } else if (line == kImportLine) {
      processes.back().frames.push_back({kImportLine});
    }
  }
  return processes;
}

// A library's frame that shows what the program is doing.
struct Sign {
  enum Scope {
    // It counts only if the program's own code has not been called back from it.
    kInnermost,
    kAnywhere,
  };
  Kind kind;
  Scope scope;
  // A part of the path, and the whole name of the function. Either may be empty.
  std::string_view file;
  std::string_view function;
};

// The first that matches wins.
constexpr auto kSigns = std::to_array<Sign>({
    {v1::Activity::RENDEZVOUS, Sign::kInnermost, "/torch/distributed/", "init_process_group"},
    {v1::Activity::RENDEZVOUS, Sign::kInnermost, "/torch/distributed/", "new_group"},
    {v1::Activity::RENDEZVOUS, Sign::kInnermost, "/jax/_src/distributed.py", "initialize"},
    {v1::Activity::RENDEZVOUS, Sign::kInnermost, "/tensorflow/", "_initialize_multi_worker"},
    {v1::Activity::LOADER, Sign::kInnermost, "/torch/utils/data/dataloader.py", "_try_get_data"},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/torch/_dynamo/convert_frame.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/torch/_inductor/compile_fx.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/torch/_inductor/async_compile.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/torch/utils/cpp_extension.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/triton/compiler/", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/triton/runtime/autotuner.py", "_bench"},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/jax/_src/compiler.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/jax/_src/interpreters/partial_eval.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/jax/_src/interpreters/mlir.py", ""},
    {v1::Activity::COMPILE, Sign::kAnywhere, "/tensorflow/", "func_graph_from_py_func"},
    {v1::Activity::IMPORT, Sign::kInnermost, "", kImportLine},
    {v1::Activity::PEERS, Sign::kInnermost, "/torch/distributed/distributed_c10d.py", ""},
    {v1::Activity::PEERS, Sign::kInnermost, "/torch/autograd/", "backward"},
    {v1::Activity::PEERS, Sign::kInnermost, "/jax/experimental/multihost_utils.py", ""},
    {v1::Activity::PEERS, Sign::kInnermost, "/jax/_src/distributed.py", "shutdown"},
    {v1::Activity::PEERS, Sign::kInnermost, "/jax/_src/array.py", "_value"},
    {v1::Activity::PEERS, Sign::kInnermost, "/jax/_src/api.py", "block_until_ready"},
    {v1::Activity::PEERS, Sign::kInnermost, "/jax/_src/interpreters/pxla.py", "__call__"},
    {v1::Activity::PEERS, Sign::kInnermost, "/tensorflow/python/eager/", "quick_execute"},
    {v1::Activity::PEERS, Sign::kInnermost, "/python/distribute/cross_device_ops.py", ""},
    {v1::Activity::SAVE, Sign::kAnywhere, "/torch/serialization.py", "save"},
    {v1::Activity::SAVE, Sign::kAnywhere, "/torch/distributed/checkpoint/state_dict_saver", ""},
    {v1::Activity::SAVE, Sign::kAnywhere, "/safetensors/", "save_file"},
    {v1::Activity::SAVE, Sign::kAnywhere, "-packages/", "save_pretrained"},
    {v1::Activity::SAVE, Sign::kAnywhere, "-packages/", "save_checkpoint"},
    {v1::Activity::SAVE, Sign::kAnywhere, "-packages/", "_save_checkpoint"},
    {v1::Activity::SAVE, Sign::kAnywhere, "-packages/", "save_model"},
    {v1::Activity::SAVE, Sign::kAnywhere, "-packages/", "save_weights"},
    {v1::Activity::SAVE, Sign::kAnywhere, "/accelerate/", "save_state"},
    {v1::Activity::SAVE, Sign::kAnywhere, "/orbax/checkpoint/", "save"},
    {v1::Activity::SAVE, Sign::kAnywhere, "/orbax/checkpoint/", "wait_until_finished"},
    {v1::Activity::LOAD, Sign::kAnywhere, "/torch/serialization.py", "load"},
    {v1::Activity::LOAD, Sign::kAnywhere, "/torch/distributed/checkpoint/state_dict_loader", ""},
    {v1::Activity::LOAD, Sign::kAnywhere, "/safetensors/", "load_file"},
    {v1::Activity::LOAD, Sign::kAnywhere, "-packages/", "from_pretrained"},
    {v1::Activity::LOAD, Sign::kAnywhere, "-packages/", "load_weights"},
    {v1::Activity::LOAD, Sign::kAnywhere, "/orbax/checkpoint/", "restore"},
    {v1::Activity::IMPORT, Sign::kAnywhere, "", kImportLine},
    {v1::Activity::CHILD, Sign::kInnermost, "/subprocess.py", ""},
    {v1::Activity::CHILD, Sign::kInnermost, "/multiprocessing/popen_fork.py", ""},
    {v1::Activity::CHILD, Sign::kInnermost, "/multiprocessing/pool.py", ""},
    {v1::Activity::CHILD, Sign::kInnermost, "/concurrent/futures/process.py", ""},
    {v1::Activity::THREAD, Sign::kInnermost, "/threading.py", "_shutdown"},
    {v1::Activity::THREAD, Sign::kInnermost, "/threading.py", "join"},
    {v1::Activity::NETWORK, Sign::kInnermost, "/socket.py", ""},
    {v1::Activity::NETWORK, Sign::kInnermost, "/ssl.py", ""},
    {v1::Activity::MODEL, Sign::kAnywhere, "/torch/nn/modules/module.py", "_call_impl"},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/numpy/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/scipy/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/sklearn/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/pandas/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/pyarrow/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/matplotlib/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/PIL/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/nltk/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/sacrebleu/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/rouge_score/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/jiwer/", ""},
    {v1::Activity::COMPUTE, Sign::kInnermost, "-packages/pycocotools/", ""},
});

struct Finding {
  Kind kind = v1::Activity::OTHER;
  // The frame that showed it.
  size_t frame = 0;
};

Finding Classify(const Process& process) {
  const size_t own = process.FirstOwn();
  for (const Sign& sign : kSigns) {
    const size_t end = sign.scope == Sign::kInnermost ? own : process.frames.size();
    for (size_t i = 0; i < end; ++i) {
      const Frame& frame = process.frames[i];
      if (Contains(frame.file, sign.file) &&
          (sign.function.empty() || frame.function == sign.function))
        return {sign.kind, i};
    }
  }
  return {};
}

// The program's own innermost frame, or else the innermost of any.
std::string Whereabouts(const Process& process) {
  const size_t own = process.FirstOwn();
  if (own < process.frames.size()) return process.frames[own].Name();
  const auto any = absl::c_find_if(process.frames, [](const Frame& f) { return !f.file.empty(); });
  return any == process.frames.end() ? "" : any->Name();
}

// Workers that have nothing to load wait for an index, outside the dataset's code.
bool IsLoading(const Process& worker) {
  return worker.FirstOwn() < worker.frames.size() ||
         absl::c_any_of(worker.frames,
                        [](const Frame& f) { return Contains(f.file, "/fetch.py"); });
}

std::string DescribeLoaderWait(std::span<const Process> children) {
  const auto busy = absl::c_find_if(children, [](const Process& child) {
    return Contains(child.heading, kLoaderWorker) && IsLoading(child);
  });
  return "waiting for its loader's worker" +
         (busy == children.end() ? "" : ", which is in " + Whereabouts(*busy));
}

// With several children, the stack does not say which of them it waits for.
std::string DescribeChildWait(std::span<const Process> children) {
  const auto in_own_code = absl::c_find_if(children, [](const Process& child) {
    return !Contains(child.heading, kLoaderWorker) && child.FirstOwn() < child.frames.size();
  });
  if (in_own_code != children.end())
    return "waiting for a child process, which is in " + Whereabouts(*in_own_code);
  return children.size() == 1 ? fmt::format("waiting for its {}", children[0].heading)
                              : "waiting for a child process";
}

std::string DescribeActivity(const std::vector<Process>& processes) {
  const std::vector<Frame>& frames = processes[0].frames;
  const auto children = std::span(processes).subspan(1);
  const Finding found = Classify(processes[0]);
  switch (found.kind) {
    case v1::Activity::IMPORT:
      return found.frame == 0 ? "importing a module"
                              : fmt::format("importing {}", frames[found.frame - 1].ShortFile());
    case v1::Activity::COMPILE:
      return "compiling";
    case v1::Activity::SAVE:
      return fmt::format("saving a checkpoint ({})", frames[found.frame].Name());
    case v1::Activity::LOAD:
      return fmt::format("loading a checkpoint ({})", frames[found.frame].Name());
    case v1::Activity::RENDEZVOUS:
      return fmt::format("waiting for peers in {}", frames[found.frame].function);
    case v1::Activity::LOADER:
      return DescribeLoaderWait(children);
    case v1::Activity::CHILD:
      return DescribeChildWait(children);
    case v1::Activity::THREAD:
      return "waiting for a thread to end";
    case v1::Activity::NETWORK:
      return "waiting for the network";
    default:
      const size_t own = processes[0].FirstOwn();
      return own == 0 || own == frames.size() ? "" : "inside " + frames[0].Name();
  }
}

// A forked child's stack goes on with the frames of its parent, which say nothing about it.
std::string_view WithoutParent(std::string_view frames) {
  size_t start = 0;
  for (const std::string_view line : Split(frames, '\n')) {
    if (Contains(line, "/multiprocessing/process.py")) return frames.substr(0, start);
    start += line.size() + 1;
  }
  return frames;
}

}  // namespace

std::string ReadFaulthandler(std::string_view text) {
  std::string frames;
  // Each frame is a line such as '  File "train.py", line 29 in load_batch'.
  for (const std::string_view line : Split(text, '\n')) {
    if (line.starts_with("Stack (")) frames.clear();
    const size_t path = line.find("File \"");
    const size_t number = line.rfind("\", line ");
    const size_t name = line.find(" in ", number);
    if (path == std::string_view::npos || name == std::string_view::npos || number < path + 6)
      continue;
    frames += fmt::format("{} at {}:{}\n", line.substr(name + 4),
                          line.substr(path + 6, number - path - 6),
                          line.substr(number + 8, name - number - 8));
  }
  return frames;
}

std::string FoldStack(std::string_view frames) {
  std::string folded;
  bool importing = false;
  for (const std::string_view line : Split(frames, '\n')) {
    if (line.empty() || Contains(line, "/share/rollcall/") || Contains(line, "<frozen runpy>"))
      continue;
    const bool machinery =
        Contains(line, "<frozen importlib") || Contains(line, "/importlib/__init__.py");
    if (!machinery || !importing) folded.append(machinery ? kImportLine : line).append("\n");
    importing = machinery;
  }
  return folded;
}

std::string DescribeChildren(const std::vector<ChildStack>& children) {
  std::map<std::pair<std::string, std::string_view>, size_t> alike;
  for (const ChildStack& child : children) {
    const std::string_view frames = WithoutParent(child.frames);
    const bool loader = Contains(frames, "/torch/utils/data/_utils/worker.py");
    ++alike[{loader ? std::string(kLoaderWorker) : "child process " + child.name, frames}];
  }
  std::string text;
  for (const auto& [child, count] : alike) {
    text += fmt::format(
        "{}{}:\n{}", child.first, count == 1 ? "" : fmt::format(" ({} alike)", count),
        child.second.empty() ? "  no Python stack\n" : Indent(Trim(child.second), "  "));
  }
  return text;
}

std::string OwnFrame(std::string_view stack) {
  const Process rank = Parse(stack).front();
  return rank.FirstOwn() < rank.frames.size() ? rank.frames[rank.FirstOwn()].Name() : "";
}

Kind KindOfActivity(std::string_view stack) { return Classify(Parse(stack).front()).kind; }

std::string DescribePlace(std::string_view stack) {
  const std::vector<Process> processes = Parse(stack);
  const std::string where = Whereabouts(processes[0]);
  const std::string activity = where.empty() ? "" : DescribeActivity(processes);
  return activity.empty() ? where : where + ", " + activity;
}

}  // namespace rollcall
