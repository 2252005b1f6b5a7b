# The core builds without gRPC, for the simulation and the sanitizers.
add_library(agent_core STATIC core.cc rank_table.cc request_relay.cc)
target_link_libraries(agent_core PUBLIC common proto)

add_library(agent STATIC agent.cc command.cc connection.cc gpu_share.cc rank_environment.cc
  rank_process.cc standby.cc)
target_link_libraries(agent PUBLIC agent_core collective gpu progress_page keeper PRIVATE rpc)
