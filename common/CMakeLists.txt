add_library(common STATIC
  address.cc capture.cc clock.cc cluster_spec.cc digest.cc document.cc files.cc flags.cc job_registry.cc log.cc
  log_reader.cc log_rules.cc output_queue.cc ports.cc process.cc random.cc service_manager.cc signals.cc slurm.cc spec_reader.cc status.cc text.cc token.cc)
target_link_libraries(common
  PUBLIC absl::status absl::statusor absl::strings absl::time fmt::fmt Threads::Threads
  PRIVATE CLI11::CLI11 OpenSSL::Crypto yaml-cpp ${CMAKE_DL_LIBS})

add_subdirectory(rpc)
