add_library(record STATIC cost.cc history.cc history_file.cc journal.cc shared_record.cc)
target_link_libraries(record PUBLIC os proto PRIVATE SQLite::SQLite3)

add_subdirectory(etcd)
