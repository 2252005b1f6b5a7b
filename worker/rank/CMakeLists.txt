add_library(progress_page STATIC contact.cc progress_page.cc)
target_link_libraries(progress_page PUBLIC common)

add_library(rank STATIC
  agent_link.cc checkpointer.cc group.cc job.cc replica.cc restore.cc roll_call.cc solo_link.cc
  stack.cc stop_signals.cc tracker.cc wire.cc)
target_link_libraries(rank
  PUBLIC common collective checkpoint progress_page
  PRIVATE absl::symbolize nlohmann_json::nlohmann_json PkgConfig::xxhash)
