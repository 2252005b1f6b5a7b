#include "worker/snapshot/store/export.h"

#include <cstdio>
#include <deque>

#include "common/os/files.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/snapshot/store/checkpoints.h"
#include "worker/snapshot/store/weights.h"

namespace rollcall::snapshot {
namespace {

using nlohmann::json;
// By the names that they are written under.
using Weights = std::vector<std::pair<std::string, const Weight*>>;

constexpr const char* kAdapterConfig = "adapter_config.json";
// A checkpoint gives the text of these, and never the name of a file to write.
constexpr std::array kConfigFiles = {"config.json", "generation_config.json", kAdapterConfig};

// One protected module, as a checkpoint has it.
struct Module {
  std::string name;
  // The weights point into these.
  std::deque<PartFile> parts;
  std::map<std::string, Weight> weights;
  // These are empty unless it is a model of transformers or PEFT. The first has the text of each
  // of kConfigFiles that applies, and the second leads from a folder's names to those above.
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> folder_names;
  // Why it cannot be written as such a model, as a clause.
  std::string obstacle;
};

absl::StatusOr<std::string> ChooseModule(const json& modules, const std::string& wanted) {
  if (modules.contains(wanted)) return wanted;
  if (wanted.empty() && modules.size() == 1) return modules.begin().key();
  if (wanted.empty() && modules.contains("model")) return "model";
  std::vector<std::string> names;
  for (const auto& entry : modules.items()) names.push_back(entry.key());
  if (names.empty()) return BadInput("the job protected no model");
  return BadInput("give --module with one of the modules that the job protected: {}",
                  ListInWords(names));
}

void ReadPretrained(const json& index, Module& module) {
  if (!index.contains("pretrained") || !index.at("pretrained").contains(module.name)) return;
  const json& pretrained = index.at("pretrained").at(module.name);
  module.obstacle = pretrained.value("obstacle", "");
  if (!module.obstacle.empty()) return;
  pretrained.at("names").get_to(module.folder_names);
  for (const char* name : kConfigFiles) {
    if (pretrained.at("files").contains(name)) module.files[name] = pretrained.at("files").at(name);
  }
}

// Maps the part's files, and gives them with the changing one last.
std::vector<const PartFile*> AddPart(const checkpoint::Lineage::Entry& stored, Part part,
                                     Module& module) {
  std::vector<const PartFile*> files;
  for (const PartFileKind kind : kPartFileKinds) {
    if (const checkpoint::Manifest::File* file = FindFile(stored.manifest, part, kind)) {
      files.push_back(&module.parts.emplace_back(stored.checkpoint.PathOf(*file)));
    } else if (kind == PartFileKind::kChanging) {
      throw std::runtime_error(Message(Lacks(part)));
    }
  }
  return files;
}

absl::StatusOr<Module> ReadModule(const checkpoint::Lineage::Entry& stored,
                                  const v1::Snapshot& snapshot, const std::string& wanted) {
  Module module{.name = wanted};
  const std::vector<const PartFile*> replicated = AddPart(stored, kReplicatedPart, module);
  for (uint32_t rank = 0; rank < (snapshot.sharded() ? snapshot.world_size() : 1); ++rank) {
    std::vector<const PartFile*> files = AddPart(stored, static_cast<Part>(rank), module);
    const PartFile& own = *files.back();
    files.insert(files.end(), replicated.begin(), replicated.end());
    const json index = json::parse(own.Bytes("index"));
    // Not a copy: copying JSON recurses, and a file may nest it deeper than the stack goes.
    const json& modules = index.at("weights");
    ASSIGN_OR_RETURN(module.name, ChooseModule(modules, module.name));
    for (const auto& [name, place] : modules.at(module.name).items()) {
      const std::string tensor = place.at("tensor");
      // If none has it, the last one says so.
      const auto file = std::find_if(files.begin(), files.end() - 1,
                                     [&](const PartFile* each) { return each->Has(tensor); });
      module.weights[name].AddShard(place, **file);
    }
    if (rank == 0) ReadPretrained(index, module);
  }
  return module;
}

// Removes what it has made, unless it is told to keep it.
class Output {
 public:
  Output() = default;
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() {
    for (; !made_.empty(); made_.pop_back()) std::remove(made_.back().c_str());
  }

  void Keep() { made_.clear(); }

  absl::Status MakeFolder(const std::string& path) {
    if (!Exists(path)) {
      RETURN_IF_ERROR(MakeFolders(path));
      made_.push_back(path);
    }
    const absl::StatusOr<std::vector<std::string>> names = ListFolder(path);
    if (names.ok() && names->empty()) return absl::OkStatus();
    return BadInput("{} exists already, and is not an empty folder", path);
  }

  absl::Status WriteText(const std::string& path, const std::string& text) {
    return Write(path, text, {});
  }

  absl::Status WriteWeights(const std::string& path, Weights weights) {
    // With the widest types first, every tensor is aligned.
    std::stable_sort(weights.begin(), weights.end(), [](const auto& a, const auto& b) {
      return a.second->element_bytes() > b.second->element_bytes();
    });
    json header = {{"__metadata__", {{"format", "pt"}}}};
    uint64_t offset = 0;
    for (const auto& [name, weight] : weights)
      header[name] = weight->HeaderEntry(name, std::exchange(offset, offset + weight->bytes()));
    return Write(path, checkpoint::FrameSafetensorsHeader(header.dump()), weights);
  }

 private:
  absl::Status Write(const std::string& path, const std::string& head, const Weights& weights) {
    return checkpoint::WriteNewFile(path, [&](const checkpoint::Sink& write) {
      made_.push_back(path);
      absl::Status written = write(head);
      for (const auto& [name, weight] : weights) {
        if (written.ok()) written = weight->Write(write);
      }
      return written;
    });
  }

  std::vector<std::string> made_;
};

// The files and their index are named as save_pretrained names them.
absl::Status WriteModel(const std::string& folder, const Weights& weights, uint64_t most_bytes,
                        Output& output) {
  std::vector<Weights> files(1);
  uint64_t total = 0;
  for (uint64_t filled = 0; const auto& entry : weights) {
    const uint64_t bytes = entry.second->bytes();
    if (filled > 0 && filled + bytes > most_bytes) {
      files.emplace_back();
      filled = 0;
    }
    files.back().push_back(entry);
    filled += bytes;
    total += bytes;
  }
  if (files.size() == 1) return output.WriteWeights(folder + "/model.safetensors", weights);
  json index = {{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    RETURN_IF_ERROR(output.WriteWeights(fmt::format("{}/{}", folder, file), files[i]));
    for (const auto& [name, weight] : files[i]) index["weight_map"][name] = file;
  }
  return output.WriteText(folder + "/model.safetensors.index.json", index.dump(2) + "\n");
}

absl::Status WriteFolder(const Module& module, const Weights& weights, const ExportOptions& options,
                         Output& output) {
  const std::string& folder = options.target;
  if (!module.obstacle.empty()) {
    return Failed("'{}' cannot be exported as a folder: {:.300}. Give a file's name, such as {}",
                  module.name, module.obstacle, "model.safetensors");
  }
  RETURN_IF_ERROR(output.MakeFolder(folder));
  RETURN_IF_ERROR(module.files.contains(kAdapterConfig)
                      ? output.WriteWeights(folder + "/adapter_model.safetensors", weights)
                      : WriteModel(folder, weights, options.most_file_bytes, output));
  // These come last, so that a folder whose export was killed does not load.
  for (const auto& [name, text] : module.files)
    RETURN_IF_ERROR(output.WriteText(fmt::format("{}/{}", folder, name), text));
  return absl::OkStatus();
}

absl::StatusOr<std::string> Export(const checkpoint::Lineage::Entry& stored,
                                   const v1::Snapshot& snapshot, const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Module module, ReadModule(stored, snapshot, options.module));
  const bool is_file = options.target.ends_with(".safetensors") || options.target.ends_with(".st");
  Weights weights;
  if (is_file || module.files.empty()) {
    for (const auto& [name, weight] : module.weights) weights.emplace_back(name, &weight);
  } else {
    for (const auto& [name, own] : module.folder_names)
      weights.emplace_back(name, &module.weights.at(own));
  }
  Output output;
  RETURN_IF_ERROR(is_file ? output.WriteWeights(options.target, weights)
                          : WriteFolder(module, weights, options, output));
  output.Keep();
  const char* remark = module.files.empty() ? ". It has no config.json, since the checkpoint "
                                              "describes no model of transformers"
                       : module.files.contains(kAdapterConfig) ? ", as a PEFT adapter"
                                                               : ", for from_pretrained";
  return fmt::format("wrote {} of '{}' at step {} to {}{}", Count(weights.size(), "tensor"),
                     module.name, snapshot.id().step(), options.target, is_file ? "" : remark);
}

absl::StatusOr<std::vector<checkpoint::Checkpoint>> ListCandidates(const ExportOptions& options) {
  if (!IsFolder(options.source)) return BadInput("{} is not a folder", options.source);
  ASSIGN_OR_RETURN(std::vector<checkpoint::Checkpoint> found, checkpoint::List(options.source));
  if (!options.step) return found;
  std::vector<std::string> others;
  std::erase_if(found, [&](const checkpoint::Checkpoint& each) {
    const std::optional<uint64_t> step = each.ReadManifest().value_or(checkpoint::Manifest()).step;
    if (step && step != options.step) others.push_back(std::to_string(*step));
    return step != options.step;
  });
  if (!found.empty() || others.empty()) return found;
  return BadInput("{} has no checkpoint of step {}, only of {}", options.source, *options.step,
                  ListInWords(others));
}

}  // namespace

absl::StatusOr<std::string> ExportWeights(const ExportOptions& options,
                                          const std::function<void(const std::string&)>& warn) {
  ASSIGN_OR_RETURN(const std::vector<checkpoint::Checkpoint> checkpoints, ListCandidates(options));
  for (const checkpoint::Checkpoint& each : checkpoints) {
    const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::Verify(each);
    if (absl::IsDataLoss(manifest.status())) {
      warn(fmt::format("passing over {}: {}", each.path, Message(manifest.status())));
      continue;
    }
    const auto snapshot = manifest.ok() ? SnapshotOf(*manifest) : manifest.status();
    if (!snapshot.ok()) return InContext(each.path, snapshot.status());
    try {
      return Export({each, *manifest}, *snapshot, options);
    } catch (const std::exception& error) {
      return Failed("cannot export {}: {:.300}", each.path, error.what());
    }
  }
  return absl::NotFoundError(options.source + " holds no whole checkpoint");
}

}  // namespace rollcall::snapshot
