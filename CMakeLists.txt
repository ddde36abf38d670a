cmake_minimum_required(VERSION 3.24)
project(fastclip LANGUAGES CXX)

option(FASTCLIP_WERROR "Treat compiler warnings as errors" OFF)
set(FASTCLIP_CUDA "" CACHE STRING "0 leaves the CUDA kernels out, 1 insists on them")
set(FASTCLIP_NVCC "" CACHE STRING "The nvcc that scripts/build_system/cuda.py found, if any")
set(FASTCLIP_GPUS "" CACHE STRING "The architectures of this machine's GPUs, such as 86;90")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could inline wide instructions into baseline code.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

set(FASTCLIP_WARNINGS -Wall -Wextra $<$<BOOL:${FASTCLIP_WERROR}>:-Werror>)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
pybind11_add_module(_C ${binding_sources})
# One unit compiles pybind11 once, which halves the build. The files' private names must differ.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_C SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${FASTCLIP_WARNINGS};-O2>")

# After the module, so that ninja starts on its long unit first and no core idles at the end.
include(csrc/cpu/cpu.cmake)
include(csrc/cuda/cuda.cmake)
target_link_libraries(_C PRIVATE fastclip_cpu fastclip_cuda ${CMAKE_DL_LIBS})
