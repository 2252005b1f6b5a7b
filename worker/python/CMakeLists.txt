# The programs find these in ../share/rollcall, in the build folder as in an installation.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  python/*.py python/py.typed)
foreach(source ${sources} survey.py)
  configure_file(${source} ${PROJECT_BINARY_DIR}/share/rollcall/${source} COPYONLY)
endforeach()
