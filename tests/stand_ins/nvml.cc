// A stand-in for libnvidia-ml.so.1. Its GPUs have the UUIDs of the stand-in for CUDA. At each call
// it reads what they show from the JSON file $STAND_IN_NVML, which is a list with one object for
// each GPU, or the text "hang" or "crash". With no such file all $STAND_IN_GPUS are healthy.
//
//   utilization, used_mib, ecc, recovery_action, clock_reasons   numbers
//   lost                                                         true
//   processes                                                    [[pid, MiB], ...]
//   xids                                                         all so far; each is told once
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "worker/health/nvml_api.h"

namespace {

using namespace rollcall::health::nvml;  // NOLINT(google-build-using-namespace)
using nlohmann::json;

constexpr Result kNotSupported = 3;
constexpr uint64_t kMib = 1 << 20;

std::array<char, 64> handles;
// How many Xids each GPU that is registered for them has told.
std::map<size_t, size_t> told;

json Gpus() {
  const char* path = std::getenv("STAND_IN_NVML");
  json gpus;
  do {
    usleep(gpus.is_null() ? 0 : 20'000);
    gpus = json::parse(std::ifstream(path != nullptr ? path : ""), nullptr, false);
  } while (gpus == "hang");
  if (gpus == "crash") raise(SIGSEGV);
  if (gpus.is_array()) return gpus;
  const char* count = std::getenv("STAND_IN_GPUS");
  return json::array_t(std::stoul(count != nullptr ? count : "2"), json::object());
}

size_t IndexOf(Device device) { return reinterpret_cast<char*>(device) - handles.data(); }

template <typename Answer>
Result Ask(Device device, Answer answer) {
  const json gpu = Gpus().at(IndexOf(device));
  if (gpu.value("lost", false)) return kGpuIsLost;
  answer(gpu);
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Result nvmlInit_v2() { return kSuccess; }

Result nvmlDeviceGetCount_v2(unsigned* count) { return *count = Gpus().size(), kSuccess; }

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  return Ask(*device = reinterpret_cast<Device>(&handles.at(index)), [](const json&) {});
}

Result nvmlDeviceGetUUID(Device device, char* uuid, unsigned size) {
  const unsigned pair = 0x0101 * (IndexOf(device) + 1);
  snprintf(uuid, size, "GPU-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", pair, pair, pair, pair, pair,
           pair, pair, pair);
  return kSuccess;
}

Result nvmlDeviceGetUtilizationRates(Device device, Utilization* use) {
  return Ask(device, [&](const json& gpu) { *use = {gpu.value("utilization", 0U), 0}; });
}

Result nvmlDeviceGetMemoryInfo(Device device, Memory* memory) {
  return Ask(device, [&](const json& gpu) {
    const uint64_t total = 81920 * kMib;
    const uint64_t used = gpu.value("used_mib", 0) * kMib;
    *memory = {total, total - used, used};
  });
}

Result nvmlDeviceGetTotalEccErrors(Device device, int kind, int counter, uint64_t* count) {
  if (kind != kUncorrected || counter != kVolatile) return kNotSupported;
  return Ask(device, [&](const json& gpu) { *count = gpu.value("ecc", 0); });
}

Result nvmlDeviceGetFieldValues(Device device, int /*count*/, Field* field) {
  return Ask(device, [&](const json& gpu) {
    field->result = field->id == kRecoveryActionField ? kSuccess : kNotSupported;
    field->value = gpu.value("recovery_action", 0);
  });
}

// As in a driver before 535, it has only its old name.
Result nvmlDeviceGetCurrentClocksThrottleReasons(Device device, uint64_t* reasons) {
  return Ask(device, [&](const json& gpu) { *reasons = gpu.value("clock_reasons", 0); });
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count, Process* processes) {
  return Ask(device, [&](const json& gpu) {
    *count = 0;
    for (const json& each : gpu.value("processes", json::array()))
      processes[(*count)++] = {each[0], each[1].get<uint64_t>() * kMib};
  });
}

Result nvmlEventSetCreate(EventSet* set) {
  return *set = reinterpret_cast<EventSet>(&told), kSuccess;
}

Result nvmlDeviceRegisterEvents(Device device, uint64_t types, EventSet /*set*/) {
  if (types != kXidEvent) return kNotSupported;
  return Ask(device, [&](const json& gpu) {
    told[IndexOf(device)] = gpu.value("xids", json::array()).size();
  });
}

Result nvmlEventSetWait_v2(EventSet /*set*/, Event* event, unsigned milliseconds) {
  constexpr unsigned kPause = 10;
  for (unsigned waited = 0; waited < milliseconds; waited += kPause, usleep(kPause * 1000)) {
    const json gpus = Gpus();
    for (auto& [index, count] : told) {
      const json xids = gpus.at(index).value("xids", json::array());
      if (count >= xids.size()) continue;
      *event = {reinterpret_cast<Device>(&handles.at(index)), kXidEvent, xids[count++]};
      return kSuccess;
    }
  }
  return kTimeout;
}
}
// NOLINTEND(readability-identifier-naming)
