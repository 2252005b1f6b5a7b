add_library(diagnosis STATIC
  activity.cc bad_step_verdicts.cc collective_verdicts.cc collectives.cc exception_verdicts.cc
  exit_verdicts.cc failure_verdicts.cc hang_limit.cc health_verdicts.cc preflight.cc process_group_verdicts.cc stacks.cc
  stall_watch.cc stop_wait.cc training_watch.cc verdict.cc warning_board.cc watch.cc)
target_link_libraries(diagnosis PUBLIC job PRIVATE explain)
