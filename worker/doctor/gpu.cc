#include <fmt/format.h>

#include <regex>

#include "common/status.h"
#include "common/text.h"
#include "worker/doctor/checks.h"

namespace rollcall::doctor {
namespace {

constexpr const char* kReload =
    "Reboot, or reload the driver: sudo rmmod nvidia_uvm nvidia_drm nvidia_modeset nvidia && sudo "
    "modprobe nvidia";

// "580.65.06", from the kernel module's banner or the library's file name.
std::string DriverVersionIn(const std::string& text) {
  std::smatch match;
  return std::regex_search(text, match, std::regex(R"(\b\d{3}\.\d+(\.\d+)?)")) ? match.str() : "";
}

Finding Explain(const DriverProbe& driver) {
  const auto finding = [](Severity severity, std::string summary, std::string remedy) {
    return Finding{"gpu", severity, std::move(summary) + ".", std::move(remedy)};
  };
  const std::string kernel = DriverVersionIn(SmallFile("/proc/driver/nvidia/version"));
  const std::string user = DriverVersionIn(driver.file.substr(driver.file.rfind('/') + 1));
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool none = driver.error == 0 || driver.error == 100 || driver.error == 101;

  if (driver.error == 34) {
    return finding(Severity::kError, ExplainNoGpu(driver),
                   "Take the folder of that stub library off LD_LIBRARY_PATH.");
  }
  if (driver.error == 804) {
    return finding(Severity::kError, ExplainNoGpu(driver),
                   "Take the 'compat' folder off LD_LIBRARY_PATH, or upgrade the host's driver.");
  }
  if (driver.error == 803 || (!kernel.empty() && !user.empty() && kernel != user)) {
    return finding(
        Severity::kError,
        fmt::format(
            "Driver mismatch: the kernel module{} and the user-space library {} differ in version",
            kernel.empty() ? "" : " " + kernel, driver.file),
        kReload);
  }
  if (!driver.file.empty() && none && visible != nullptr) {
    return finding(Severity::kWarning, ExplainNoGpu(driver),
                   "To see them all: unset CUDA_VISIBLE_DEVICES");
  }
  if (!kernel.empty() && (driver.file.empty() || !Exists("/dev/nvidiactl"))) {
    return finding(
        Severity::kWarning,
        fmt::format("The host runs NVIDIA driver {}, but {} missing here, as in a container that "
                    "was given no GPU",
                    kernel,
                    driver.file.empty() ? "libcuda.so.1 is" : "the devices /dev/nvidia* are"),
        "Start the container with 'docker run --gpus all', or request nvidia.com/gpu for the pod.");
  }
  if (none) {
    const bool broken =
        driver.file.empty() && !driver.load_error.starts_with("libcuda.so.1: cannot open");
    return finding(
        broken ? Severity::kError : Severity::kNote,
        "There is no GPU to use: " + ExplainNoGpu(driver),
        broken ? "Install the driver again."
               : "Training runs on the CPU. If this machine has a GPU, install its driver.");
  }
  return finding(Severity::kError, ExplainNoGpu(driver),
                 driver.error == 802 ? "sudo systemctl start nvidia-fabricmanager"
                                     : std::string("See 'dmesg | grep NVRM'. ") + kReload);
}

}  // namespace

Findings CheckGpu(const absl::StatusOr<CudaSurvey>& survey) {
  if (absl::IsDeadlineExceeded(survey.status())) {
    return {{"gpu", Severity::kError, fmt::format("The probe hung: {}.", Message(survey.status())),
             "A healthy driver is this slow only outside persistence mode ('sudo nvidia-smi -pm "
             "1'); --timeout 1m waits "
             "longer. Otherwise look for Xid errors in dmesg."}};
  }
  if (!survey.ok())
    return {{"gpu", Severity::kError,
             fmt::format("The probe failed: {}.", Message(survey.status())),
             "Install the driver again."}};
  const DriverProbe& driver = survey->driver;
  if (driver.gpus.empty()) return {Explain(driver)};
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return {
      {"gpu", Severity::kOk,
       fmt::format(
           "{} visible ({}){}.", Count(driver.gpus.size(), "GPU"), driver.gpus[0].name,
           visible == nullptr ? "" : fmt::format(", with CUDA_VISIBLE_DEVICES='{}'", visible))}};
}

}  // namespace rollcall::doctor
