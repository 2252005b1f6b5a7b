# The core builds without gRPC, for the simulation and the sanitizers.
add_library(agent_core STATIC core.cc rank_table.cc request_relay.cc)
target_link_libraries(agent_core PUBLIC common proto)

add_library(agent STATIC agent.cc connection.cc gpu_share.cc rank_process.cc)
target_link_libraries(agent PUBLIC agent_core gpu progress_page keeper PRIVATE rpc)
