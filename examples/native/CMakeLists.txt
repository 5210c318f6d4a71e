cmake_minimum_required(VERSION 3.21)
project(kiln_examples C CXX)
find_package(kiln REQUIRED)

add_executable(train train.c)
target_link_libraries(train PRIVATE kiln::c)

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE kiln::kiln)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE kiln::c)
