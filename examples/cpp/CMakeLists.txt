cmake_minimum_required(VERSION 3.18)
project(fit_line CXX)

if(NOT TARGET rollcall::rollcall)
  find_package(rollcall REQUIRED)
endif()
add_executable(fit_line fit_line.cc)
target_link_libraries(fit_line PRIVATE rollcall::rollcall)
