add_library(cli STATIC
  checkpoint.cc client.cc commands.cc completion.cc control.cc coordinator.cc
  credentials.cc doctor.cc etcd_settings.cc events.cc logs.cc recorded_job.cc report.cc
  restart.cc run.cc runs.cc settings.cc spec.cc stacks.cc status.cc status_text.cc worker.cc wrap.cc
  launch/claims.cc launch/fleet.cc launch/launcher.cc launch/layout.cc
  launch/other_launchers.cc launch/rendezvous.cc launch/share.cc launch/ssh.cc launch/ssh_link.cc
  launch/tether.cc launch/torchrun.cc)
target_link_libraries(cli PUBLIC proto_json agent checkpoint coordinator_server doctor)
target_compile_definitions(cli PRIVATE VERSION="${PROJECT_VERSION}")

add_executable(rollcall main.cc)
target_link_libraries(rollcall PRIVATE cli)
