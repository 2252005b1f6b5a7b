#include "common/explain/rules/tables.h"

namespace rollcall::rules {
namespace {

constexpr std::string_view kEnlargeShm =
    "Start the container with --shm-size=1g (more for many loader workers) or --ipc=host; on "
    "Kubernetes, mount an emptyDir with medium Memory at /dev/shm.";
constexpr std::string_view kTraceCrash =
    "Rerun with PYTHONFAULTHANDLER=1 to see where. Check that compiled extensions, NCCL and CUDA "
    "match the framework's build.";

constexpr LogRule kRules[] = {
    {.name = "limits",
     .phrases = "Too many open files|received 0 items of ancdata",
     .weight = kUnlessWarning,
     .summary = "The process ran out of file descriptors",
     .remedy = "Raise 'ulimit -n'. With a DataLoader, use fewer workers, or "
               "torch.multiprocessing.set_sharing_strategy('file_system')."},
    {.name = "shm",
     .phrases = "Error while creating shared memory segment|posix_fallocate failed|insufficient "
                "shared memory (shm)|failed to extend /dev/shm|unable to write to file "
                "</torch_|unable to allocate shared memory(shm)|workers are out of shared "
                "memory|unable to resize file </torch_",
     .summary = "Shared memory (/dev/shm) is too small",
     .remedy = kEnlargeShm},
    {.name = "shm",
     .phrases = "No space left on device",
     .near = "/dev/shm|SemLock|_share_fd_cpu_|_share_filename_cpu_|_new_shared|shared_memory.py",
     .summary = "Shared memory (/dev/shm) is too small",
     .remedy = kEnlargeShm},
    {.name = "shm",
     .phrases = "is killed by signal: Bus error",
     .summary = "A DataLoader worker died of a bus error, which nearly always means that shared "
                "memory (/dev/shm) is too small",
     .remedy = kEnlargeShm},
    {.name = "shm",
     .phrases = "Error while attaching to shared memory segment",
     .weight = kSecondary,
     .summary = "A rank could not attach to another's shared memory: they do not see the same "
                "/dev/shm, or it is too small",
     .remedy = "Give containers on one host --ipc=host, and check that systemd's RemoveIPC is off. "
               "NCCL_SHM_DISABLE=1 runs without it."},
    {.name = "memory",
     .phrases = "oom_kill event|oom-kill event|have been OOM Killed|Exceeded job memory "
                "limit|Exceeded step memory limit|exceeded memory limit|killed by the cgroup "
                "out-of-memory handler|TERM_MEMLIMIT",
     .summary = "The job went over its memory limit, and the scheduler killed it. This is host "
                "memory (RAM), not the GPU's",
     .remedy = "Ask for more with --mem or --mem-per-cpu, or use fewer data loader workers. 'sacct "
               "-j JOB -o MaxRSS,ReqMem' shows what it took."},
    {.name = "memory",
     .phrases = "Reason: OOMKilled|\"OOMKilled\": true|was OOMKilled|Out of memory: Killed "
                "process|Out of memory: Kill process|invoked oom-killer|due to the node running "
                "low on memory|killed due to memory pressure|The node was low on resource: "
                "memory|ran out of memory and was killed by the kernel",
     .summary = "The host or the container ran out of memory (RAM), and a process was killed",
     .remedy = "Raise the memory limit, or lower the number of data loader workers and what each "
               "rank loads at once."},
    {.name = "memory",
     .phrases = "is killed by signal: Killed",
     .summary =
         "A DataLoader worker was killed (SIGKILL), most likely because the host ran out of memory",
     .remedy = "Look for the OOM killer in dmesg. Lower num_workers or prefetch_factor, or give "
               "the job more RAM. Large Python lists in a dataset are copied into every worker."},
    {.name = "memory",
     .phrases =
         "DefaultCPUAllocator: can't allocate memory|DefaultCPUAllocator: not enough memory|[Errno "
         "12] Cannot allocate memory|std::bad_alloc|_ArrayMemoryError|MemoryError: Unable to "
         "allocate|Cannot allocate memory (12)|allocator mklcpu|by allocator cpu|could not "
         "allocate pinned host memory|paging file is too small",
     .weight = kUnlessWarning,
     .summary = "The host ran out of memory (RAM), or the process met a limit on it",
     .remedy = "Give the job more memory, or lower the number of data loader workers and what each "
               "rank loads at once. Check 'ulimit -v' and vm.max_map_count too."},
    {.name = "limits",
     .phrases = "can't start new thread|pthread_create failed|Thread creation failed|fork: "
                "Resource temporarily unavailable|fork: retry: Resource temporarily|creation via "
                "pthread_create() failed",
     .weight = kUnlessWarning,
     .summary = "The process could not start another thread or process",
     .remedy = "Raise 'ulimit -u' or the container's pids limit, or lower OMP_NUM_THREADS and the "
               "number of data loader workers."},
    {.name = "loader",
     .phrases = "is killed by signal: Segmentation fault|Unexpected segmentation fault encountered "
                "in worker|is killed by signal: Aborted|is killed by signal: Floating point|is "
                "killed by signal: Illegal instruction",
     .weight = kSecondary,
     .summary = "A DataLoader worker crashed in native code, with a segmentation fault or the like",
     .remedy = "Rerun with num_workers=0 and PYTHONFAULTHANDLER=1 to see where. Libraries that are "
               "not safe to fork need multiprocessing_context='spawn'."},
    {.name = "loader",
     .phrases = ") exited unexpectedly|is killed by signal:",
     .near = "DataLoader worker (pid",
     .unless = "signal: Terminated|signal: Hangup|signal: Interrupt",
     .weight = kSecondary,
     .summary = "A DataLoader worker died, most often because the host ran out of memory or "
                "/dev/shm is too small",
     .remedy = "Look for the worker's own error further up, and for the OOM killer in dmesg. Lower "
               "num_workers, or rerun with num_workers=0 to see the error."},
    // PyTorch raises these, and not its own error, if the worker had already queued a batch.
    {.name = "loader",
     .phrases = "ConnectionResetError|ConnectionRefusedError|FileNotFoundError|EOFError",
     .near = "multiprocessing/connection.py",
     .weight = kVague,
     .summary = "A helper process, such as a DataLoader worker, has gone, most often because the "
                "host ran out of memory",
     .remedy = "Look for its own error further up, and for the OOM killer in dmesg. Lower "
               "num_workers, or rerun with num_workers=0 to see the error."},
    {.name = "loader",
     .phrases = "DataLoader timed out after",
     .weight = kSecondary,
     .summary = "A DataLoader worker gave no batch within the loader's timeout",
     .remedy = "Look for slow storage, or a lock that was held when the worker forked. 'rollcall "
               "stacks' shows where workers wait."},
    {.name = "crash",
     .phrases = "Fatal Python error: Segmentation fault|Segmentation fault (core dumped)|Caught "
                "signal 11 (Segmentation fault|Signal: Segmentation fault|SIGSEGV (@0x|*** SIGSEGV "
                "received|Segfault encountered|Windows fatal exception: access violation",
     .weight = kSecondary,
     .summary = "A process crashed with a segmentation fault (SIGSEGV) in native code",
     .remedy = kTraceCrash},
    {.name = "crash",
     .phrases = "double free or corruption|free(): invalid pointer|free(): double free|malloc(): "
                "corrupted|corrupted size vs. prev_size|corrupted double-linked "
                "list|munmap_chunk(): invalid pointer|stack smashing detected",
     .weight = kSecondary,
     .summary = "Native code corrupted the process's memory",
     .remedy = kTraceCrash},
    {.name = "crash",
     .phrases = "Fatal Python error: Bus error|Bus error (core dumped)|Caught signal 7 (Bus "
                "error|Signal: Bus error",
     .weight = kSecondary,
     .summary = "A process died of a bus error (SIGBUS): /dev/shm is too small, or a mapped file "
                "was cut short",
     .remedy = kEnlargeShm},
    {.name = "crash",
     .phrases = "Fatal Python error: Illegal instruction|Illegal instruction (core dumped)",
     .weight = kSecondary,
     .summary = "A library uses instructions that this CPU lacks (SIGILL)",
     .remedy = "Install a build for this CPU, or build the package on this kind of host."},
    {.name = "scheduler",
     .phrases = "DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT|has exceeded its time "
                "limit|active longer than specified deadline",
     .weight = kSecondary,
     .summary = "The scheduler ended the job at its time limit",
     .remedy = "Ask for more with --time, or save checkpoints and resubmit or requeue the job. If "
               "it had stopped making progress before that, look for a hang."},
    {.name = "scheduler",
     .phrases = "DUE TO PREEMPTION|DUE TO JOB REQUEUE|TERM_PREEMPT|Preempted by a pod|Preempted in "
                "order to admit",
     .weight = kSecondary,
     .summary = "The scheduler preempted or requeued the job",
     .remedy = "Resume from the last checkpoint. Submit with --requeue, and save on SIGTERM."},
    {.name = "scheduler",
     .phrases = "DUE TO NODE FAILURE|srun: error: Node failure on",
     .summary = "One of the job's nodes failed, and the scheduler ended the job",
     .remedy = "Resubmit with --exclude for that node. 'sinfo -R' gives the reason."},
    {.name = "scheduler",
     .phrases = "srun: error: Task launch for|Unable to create step for job|srun: error: "
                "Application launch failed|error: execve():|Batch job submission failed",
     .weight = kSecondary,
     .summary = "Slurm could not start the job's tasks, for the reason that its line gives",
     .remedy = "Check that srun asks for no more than the job was given, and that the program "
               "exists on every node. If the line names a node, show it to the administrators."},
    {.name = "scheduler",
     .phrases = "CANCELLED AT 20",
     .near = "slurmstepd|error: *** JOB|error: *** STEP",
     .weight = kIfFirst,
     .summary = "The job was cancelled, by scancel or because a task elsewhere had failed",
     .remedy = "'sacct -j JOB -o JobID,State%30,ExitCode' shows who cancelled it, and how each "
               "step ended."},
    {.name = "signal",
     .phrases = "Received 1 death signal|Received Signals.SIGHUP death signal|closing signal "
                "SIGHUP|is killed by signal: Hangup",
     .weight = kSecondary,
     .summary = "The launcher got SIGHUP, because its terminal or ssh session closed",
     .remedy = "Start it under tmux, setsid or a scheduler. nohup is not enough, since torchrun "
               "handles SIGHUP itself."},
    {.name = "signal",
     .phrases = "Received 15 death signal|Received Signals.SIGTERM death signal|Received SIGTERM: "
                "15|is killed by signal: Terminated",
     .weight = kIfFirst,
     .summary = "The job was told to stop from outside (SIGTERM)",
     .remedy = "See who sent it: a scheduler's time limit or preemption, an eviction, a user, or a "
               "launcher after a failure on another host."},
    {.name = "signal",
     .phrases = "Received 2 death signal|Received Signals.SIGINT death signal|closing signal "
                "SIGINT|KeyboardInterrupt",
     .weight = kIfFirst,
     .summary = "The job was interrupted (Ctrl-C, or SIGINT)",
     .remedy = "If it seemed to hang, the traceback shows where it waited. Under 'rollcall run' "
               "the incident names the rank that held it up."},
};

}  // namespace

std::span<const LogRule> Host() { return kRules; }

}  // namespace rollcall::rules
