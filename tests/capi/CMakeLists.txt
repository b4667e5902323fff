# Builds SOURCE against the installed package of version WANTED, as an application would.
cmake_minimum_required(VERSION 3.16)
project(application C)

find_package(gdr_window 999 QUIET)
if(gdr_window_FOUND)
  message(FATAL_ERROR "The package passes for a later version.")
endif()
find_package(gdr_window REQUIRED)
find_package(gdr_window ${WANTED} EXACT REQUIRED)

add_executable(shared ${SOURCE})
target_link_libraries(shared gdr_window::gdr_window)
add_executable(static ${SOURCE})
target_link_libraries(static gdr_window::static)
