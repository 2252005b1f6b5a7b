# The core and the history build without gRPC, for the simulation and the sanitizers.
add_library(coordinator STATIC
  admission.cc core.cc ending.cc group_verdicts.cc history.cc job.cc journal.cc key_store.cc
  membership.cc pacer.cc preflight.cc recovery.cc restart_policy.cc stacks.cc stall_verdicts.cc
  status_view.cc stored_report.cc verdicts.cc watch.cc)
target_link_libraries(coordinator PUBLIC common proto PRIVATE SQLite::SQLite3)

add_library(coordinator_server STATIC health.cc serve.cc server.cc)
target_link_libraries(coordinator_server PUBLIC coordinator rpc PRIVATE web gRPC::grpc++_reflection)

add_subdirectory(web)
