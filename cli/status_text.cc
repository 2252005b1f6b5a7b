#include "cli/status_text.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "common/os/process.h"
#include "common/text.h"
#include "coordinator/record/cost.h"

namespace rollcall::cli {
namespace {

constexpr size_t kMostRows = 32;
constexpr int kMostIncidents = 5;

enum class Tint { kRed = 31, kGreen = 32, kYellow = 33 };

std::string Paint(const std::string& text, Tint tint, bool colour) {
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(tint), text) : text;
}

std::string Clock(double unix_seconds) {
  return absl::FormatTime("%H:%M:%S", absl::UnixEpoch() + absl::Seconds(unix_seconds),
                          absl::LocalTimeZone());
}

struct Row {
  const v1::TaskStatus* task;
  // Null for a task without ranks.
  const v1::RankStatus* rank;
};

using Cells = std::array<std::string, 10>;

Cells CellsOf(const Row& row) {
  const v1::TaskStatus& task = *row.task;
  Cells cells;
  cells.fill("-");
  cells[0] = task.name();
  cells[1] = Lowercase(v1::TaskState_Name(task.state())).erase(0, std::string_view("task_").size());
  if (task.pid() != 0)
    cells[9] =
        Describe(absl::Ceil(absl::Seconds(task.heartbeat_age_seconds()), absl::Milliseconds(1)));
  if (!task.phase().empty()) cells[5] = task.phase();
  if (row.rank == nullptr) return cells;
  const v1::RankStatus& rank = *row.rank;
  cells[2] = std::to_string(rank.rank());
  cells[3] = std::to_string(rank.pid());
  if (!rank.device().empty()) cells[4] = rank.device();
  cells[5] = rank.phase();
  if (rank.step() > 0) {
    cells[6] = std::to_string(rank.step());
    // The first release's records have a loss, and no word on whether it is known.
    if (rank.loss_known() || rank.loss() != 0) cells[7] = fmt::format("{:.4f}", rank.loss());
    if (const double rate = rank.samples_per_second(); rate > 0)
      cells[8] = fmt::format("{:.{}f}", rate, rate < 10 ? 2 : 0);
  }
  return cells;
}

// Culprits first, then ranks of tasks that are not running, then those furthest behind.
void KeepOutliers(const v1::JobStatus& status, std::vector<Row>& rows) {
  std::set<uint32_t> culprits;
  for (const v1::Incident& incident : status.incidents()) {
    if (incident.open())
      culprits.insert(incident.culprit_ranks().begin(), incident.culprit_ranks().end());
  }
  const auto calm = [&](const Row& row) {
    const v1::RankStatus& rank =
        row.rank != nullptr ? *row.rank : v1::RankStatus::default_instance();
    return std::tuple(row.rank == nullptr || !culprits.contains(rank.rank()),
                      row.task->state() == v1::TASK_RUNNING || row.task->state() == v1::TASK_READY,
                      rank.step(), rank.rank(), row.task);
  };
  std::partial_sort(rows.begin(), rows.begin() + kMostRows / 2, rows.end(),
                    [&](const Row& a, const Row& b) { return calm(a) < calm(b); });
  rows.resize(kMostRows / 2);
}

std::string Table(const v1::JobStatus& status) {
  std::vector<Row> rows;
  for (const v1::TaskStatus& task : status.tasks()) {
    if (task.ranks().empty()) rows.push_back({&task, nullptr});
    for (const v1::RankStatus& rank : task.ranks()) rows.push_back({&task, &rank});
  }
  const size_t total = rows.size();
  if (total > kMostRows) KeepOutliers(status, rows);
  std::vector<Cells> lines = {{"TASK", "STATE", "RANK", "PID", "DEVICE", "PHASE", "STEP", "LOSS",
                               "SAMPLES/S", "HEARTBEAT"}};
  std::transform(rows.begin(), rows.end(), std::back_inserter(lines), CellsOf);
  std::array<size_t, std::tuple_size_v<Cells>> widths{};
  for (const Cells& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i)
      widths.at(i) = std::max(widths.at(i), cells.at(i).size());
  }
  std::string text;
  for (const Cells& cells : lines) {
    for (size_t i = 0; i + 1 < cells.size(); ++i)
      text += fmt::format("{:<{}}  ", cells.at(i), widths.at(i));
    text += cells.back() + "\n";
  }
  if (rows.size() < total)
    text +=
        fmt::format("and {} more, none further behind; --json has them all\n", total - rows.size());
  return text;
}

std::string DescribeGpu(const v1::GpuStatus& gpu) {
  constexpr double kMibInGib = 1024;
  return fmt::format("GPU {} {}{}", gpu.index(),
                     gpu.utilization_known() ? fmt::format("{}% busy", gpu.utilization_percent())
                                             : "of unknown use",
                     gpu.memory_total_mib() == 0
                         ? ""
                         : fmt::format(", {:.1f} of {:.1f} GiB", gpu.memory_used_mib() / kMibInGib,
                                       gpu.memory_total_mib() / kMibInGib));
}

// A large job's GPUs are left to --json, and only what is wrong with them is shown.
std::string DescribeHosts(const v1::JobStatus& status) {
  size_t gpus = 0;
  for (const v1::TaskStatus& task : status.tasks()) gpus += task.gpus_size();
  std::string text;
  size_t findings = 0;
  for (const v1::TaskStatus& task : status.tasks()) {
    for (int i = 0; i < task.gpus_size() && gpus <= 2 * kMostRows; ++i)
      text += fmt::format("{}  {}\n", task.name(), DescribeGpu(task.gpus(i)));
    for (const v1::HealthFinding& finding : task.health()) {
      if (finding.severity() == v1::HealthFinding::NOTE && gpus > 2 * kMostRows) continue;
      if (++findings > kMostRows) continue;
      text += fmt::format("{}  {}: {}\n", task.name(),
                          Lowercase(v1::HealthFinding::Severity_Name(finding.severity())),
                          finding.summary());
    }
  }
  if (findings > kMostRows)
    text += fmt::format("and {} more; --json has them all\n", findings - kMostRows);
  return text.empty() ? "" : "\n" + text;
}

std::string DescribeSize(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"kB", "MB", "GB", "TB"};
  double size = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; size >= 999.95 && unit + 1 < kUnits.size(); ++unit) size /= 1000;
  return fmt::format("{:.1f} {}", size, kUnits.at(unit));
}

// The first items, as many as fit on about one line.
std::string ListBriefly(const std::vector<std::string>& items) {
  constexpr size_t kMostBytes = 120;
  if (items.empty()) return "nothing";
  std::string text = items.front();
  size_t shown = 1;
  for (; shown < items.size() && text.size() + items[shown].size() < kMostBytes; ++shown)
    text += ", " + items[shown];
  if (shown == items.size()) return text;
  return fmt::format("{}, and {} more; --json has them all", text, items.size() - shown);
}

std::string DescribeInventory(const v1::JobStatus& status) {
  if (!status.has_state_inventory()) return "";
  const v1::StateInventory& inventory = status.state_inventory();
  std::vector<std::string> kept;
  for (const v1::StateInventory::Item& item : inventory.kept())
    kept.push_back(item.name() + " " + DescribeSize(item.bytes()));
  return fmt::format("Kept: {}.\nStarts afresh: {}.\n", ListBriefly(kept),
                     ListBriefly({inventory.afresh().begin(), inventory.afresh().end()}));
}

}  // namespace

std::string DescribeIncident(const v1::Incident& incident, bool in_full, bool colour) {
  const std::string open = " (open), for " + Describe(absl::Seconds(incident.duration_seconds()));
  const std::string heading = fmt::format("Incident {} at {}{}:", incident.id(),
                                          Clock(incident.time()), incident.open() ? open : "");
  std::string text = fmt::format("{} {}\n",
                                 Paint(heading, incident.interrupted() ? Tint::kRed : Tint::kYellow,
                                       colour && incident.open()),
                                 PlainText(incident.summary()));
  const auto add = [&](const std::string& detail) {
    text += Indent(Trim(PlainText(detail)), "    ");
  };
  if (incident.open() || in_full) {
    add(incident.evidence());
    add(incident.stack());
    add(incident.remedy());
  }
  add(incident.action());
  add(incident.replay_summary());
  add(coordinator::DescribeCost(incident));
  return text;
}

bool UseColour() {
  return isatty(STDOUT_FILENO) != 0 && Variable("NO_COLOR").empty() && Variable("TERM") != "dumb";
}

std::string DescribeStatus(const v1::JobStatus& status, bool colour) {
  const bool well = status.state() == v1::RUNNING || status.state() == v1::SUCCEEDED;
  const Tint tint = well ? Tint::kGreen : status.state() == v1::FAILED ? Tint::kRed : Tint::kYellow;
  std::string text = fmt::format("{}  {}\n", Paint(v1::JobState_Name(status.state()), tint, colour),
                                 PlainText(status.summary()));
  std::string facts =
      fmt::format("Job '{}', generation {}, {} of {} used.", status.job(), status.generation(),
                  status.restarts(), Count(status.max_restarts(), "restart"));
  if (status.weights_agreed_step() > 0)
    facts += fmt::format(" Weights last agreed at step {}.", status.weights_agreed_step());
  // A job's last save may be of a step that never had the time to become safe.
  if (status.safe_step() > 0 && status.safe_step() >= status.saved_step())
    facts += fmt::format(" Safe step: {}.", status.safe_step());
  if (status.saved_step() > 0)
    facts += fmt::format(" Newest checkpoint: step {}.", status.saved_step());
  if (status.has_leader())
    facts += fmt::format(" Leader: {} (pid {}), term {}.", status.leader().address(),
                         status.leader().pid(), status.leader().term());
  text += PlainText(fmt::format("{}\n{}\n{}{}", facts, DescribeInventory(status), Table(status),
                                DescribeHosts(status)));
  const int first = std::max(0, status.incidents_size() - kMostIncidents);
  if (!status.incidents().empty()) text += "\n";
  if (first > 0)
    text += fmt::format("{} before these; 'rollcall events' has them.\n", Count(first, "incident"));
  for (int i = first; i < status.incidents_size(); ++i) {
    const bool fatal = i + 1 == status.incidents_size() && status.state() == v1::FAILED;
    text += DescribeIncident(status.incidents(i), fatal, colour);
  }
  return text;
}

std::string DescribeEvent(const v1::Event& event, bool colour) {
  const std::string text = std::string(Trim(PlainText(event.message()))) + "\n";
  const size_t end = text.find('\n') + 1;
  const std::string label = event.level() == v1::Event::ERROR ? Paint("error: ", Tint::kRed, colour)
                            : event.level() == v1::Event::WARNING
                                ? Paint("warning: ", Tint::kYellow, colour)
                                : "";
  return fmt::format("{} {}{}{}", Clock(event.time()), label, text.substr(0, end),
                     Indent(text.substr(end), "    "));
}

}  // namespace rollcall::cli
