cmake_minimum_required(VERSION 3.18)
project(offload_core LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The extension takes addresses and lengths, so it links no libtorch and one build serves every torch.
file(GLOB sources CONFIGURE_DEPENDS aio_kernels/csrc/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_compile_definitions(_native PRIVATE _FILE_OFFSET_BITS=64)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

Python_add_library(_sigint MODULE WITH_SOABI offload_core/csrc/sigint.cpp)
target_compile_options(_sigint PRIVATE -Wall -Wextra)
target_link_libraries(_sigint PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION aio_kernels)
install(TARGETS _sigint LIBRARY DESTINATION offload_core)
