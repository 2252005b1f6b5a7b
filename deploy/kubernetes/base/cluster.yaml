# The range must match the completions and the parallelism in workers.yaml.
cluster:
  coordinator: ["rollcall-coordinator.rollcall:7650"]
  worker: ["rollcall-worker-[0-2].rollcall:2222"]
