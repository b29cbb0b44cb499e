cmake_minimum_required(VERSION 3.16)
project(mlx5_direct_examples C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(MLX5_DIRECT REQUIRED IMPORTED_TARGET mlx5-direct)

add_executable(client client.c)
target_link_libraries(client PkgConfig::MLX5_DIRECT Threads::Threads)

add_executable(tick_to_trade tick_to_trade.cpp)
target_link_libraries(tick_to_trade PkgConfig::MLX5_DIRECT)
