add_library(coordinator_core STATIC
  admission.cc adoption.cc bad_steps.cc core.cc directives.cc drains.cc drill.cc ending.cc
  exclusion.cc faults.cc fence.cc folders.cc hold.cc host_health.cc key_store.cc last_save.cc
  launches.cc membership.cc outcome.cc pacer.cc places.cc protected_recovery.cc refusals.cc
  replay_judge.cc requested_restart.cc resident_recovery.cc restart_policy.cc restart_recovery.cc
  roster.cc safe_step.cc seeds.cc snapshot_cadence.cc snapshot_census.cc snapshot_plans.cc
  snapshot_saves.cc spares.cc supervise_generation.cc supervisor.cc waiting.cc warnings.cc)
target_link_libraries(coordinator_core PUBLIC diagnosis policies record)
