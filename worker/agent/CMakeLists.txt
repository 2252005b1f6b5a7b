add_subdirectory(core)

add_library(numa_binding STATIC numa_binding.cc)
target_link_libraries(numa_binding PUBLIC os)

add_library(agent STATIC
  activity_meter.cc agent.cc command.cc connection.cc fork_server.cc gpu_share.cc health_monitor.cc
  introduction.cc kept_sources.cc leader_search.cc
  rank_environment.cc rank_output.cc rank_plan.cc rank_process.cc run_record.cc stack_reader.cc
  standby.cc waiting_processes.cc warm_spare.cc)
target_link_libraries(agent PUBLIC agent_core explain health keeper link numa_binding rpc runs snapshot)
