# Settings for a job that rides out faults: rollcall run --config configs/resilient.yaml
workers: 3
min-tasks: 2
max-restarts: 50
state-dir: run/state
log-dir: run/logs
command: [rollcall-train, --checkpoint-dir, run/checkpoints]
