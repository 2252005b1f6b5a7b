add_executable(rollcall-bench main.cc)
target_link_libraries(rollcall-bench PRIVATE rank)
