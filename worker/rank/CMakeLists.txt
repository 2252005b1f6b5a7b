add_library(progress_page STATIC contact.cc progress_page.cc)
target_link_libraries(progress_page PUBLIC common)
