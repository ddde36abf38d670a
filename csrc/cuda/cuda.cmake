# The fastclip_cuda library: the kernels if they can be built, and cuda_build.h in any case.

include(${CMAKE_CURRENT_LIST_DIR}/toolkit.cmake)
find_cuda_toolkit()

add_library(fastclip_cuda INTERFACE)
target_include_directories(fastclip_cuda INTERFACE ${CMAKE_BINARY_DIR}/generated)

if(NOT DEFINED cuda_problem)
  set(FASTCLIP_WITH_CUDA ON)
  set(gencodes ${cuda_archs})
  list(TRANSFORM gencodes REPLACE "^([a-z]+)_(.+)$" "-gencode=arch=compute_\\2,code=\\1_\\2")
  if(FASTCLIP_WERROR)
    set(werror -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  # The options file keeps the arithmetic exactly as written: a contracted multiply and add would
  # change the factor's bits, and would set the GPU apart from the tests' emulation of it.
  set(options ${CMAKE_CURRENT_LIST_DIR}/nvcc.options)
  set(object ${CMAKE_BINARY_DIR}/cuda_kernels.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${cuda_compiler} --options-file ${options} ${gencodes} --threads 0 ${werror}
            -Wno-deprecated-gpu-targets -Xfatbin=-compress-all
            -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra -I${PROJECT_SOURCE_DIR}/csrc
            -MD -MF ${object}.d -c ${CMAKE_CURRENT_LIST_DIR}/gpu.cu -o ${object}
    DEPENDS ${CMAKE_CURRENT_LIST_DIR}/gpu.cu ${options}
    DEPFILE ${object}.d
    COMMENT "Building the CUDA kernels"
    VERBATIM)
  add_library(cuda_kernels STATIC ${object})
  set_target_properties(cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
  # A static runtime, so that the module imports without a driver and beside any torch's own.
  target_link_libraries(fastclip_cuda INTERFACE cuda_kernels ${cuda_runtime} pthread dl rt)
elseif(FASTCLIP_CUDA STREQUAL "1")
  message(FATAL_ERROR "FASTCLIP_CUDA=1, but this would be ${cuda_problem}\n"
          "CUDACXX=none takes NVIDIA's Python packages in place of this machine's toolkit, and "
          "CUDAHOSTCXX gives nvcc another C++ compiler.")
elseif(NOT FASTCLIP_CUDA STREQUAL "0")
  message(WARNING "No CUDA kernels, so GPUs will need Triton. This is ${cuda_problem}")
endif()

configure_file(${CMAKE_CURRENT_LIST_DIR}/cuda_build.h.in generated/cuda_build.h @ONLY)
