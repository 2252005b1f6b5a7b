add_library(rpc STATIC channel.cc)
target_link_libraries(rpc PUBLIC common proto_service PRIVATE absl::synchronization)
