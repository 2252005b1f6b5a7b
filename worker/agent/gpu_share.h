// Which of a machine's GPUs belong to a task.
#pragma once

#include <string>
#include <vector>

#include "common/cluster_spec.h"

namespace rollcall::agent {

// The visible GPUs, as entries for CUDA_VISIBLE_DEVICES. It asks a child process, with a deadline,
// so the caller never loads CUDA and a broken driver cannot hang it.
std::vector<std::string> VisibleGpus();

// The tasks of the spec that run on the same host as `task`, itself included.
std::vector<TaskName> TasksBeside(const ClusterSpec& spec, const TaskName& task);

// Divides the GPUs among the tasks as evenly as they go. With fewer GPUs than tasks, every task
// sees them all.
std::vector<std::string> ShareOf(const std::vector<std::string>& gpus,
                                 const std::vector<TaskName>& tasks, const TaskName& task);

}  // namespace rollcall::agent
