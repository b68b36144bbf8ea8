cmake_minimum_required(VERSION 3.24)
project(graft_example LANGUAGES CXX)

find_package(graft REQUIRED)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE graft::graft)
