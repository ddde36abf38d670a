# The fastclip_cpu library: baseline code, and kernels/ once for each instruction set.

file(GLOB cpu_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cpp)

add_library(fastclip_cpu OBJECT ${cpu_sources})
# Outside the kernels no multiply and add are fused, so that decisions have torch's bits on Arm too.
target_compile_options(fastclip_cpu PRIVATE ${FASTCLIP_WARNINGS} PUBLIC -ffp-contract=off)

function(add_kernels isa vector_bytes)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE FASTCLIP_ISA=${isa}
                                                    FASTCLIP_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernels_${isa} PRIVATE ${FASTCLIP_WARNINGS} -ffp-contract=fast ${ARGN})
  target_sources(fastclip_cpu INTERFACE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(generic 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernels(avx2 32 ${avx2_flags})
  if(FASTCLIP_EMULATE_AVX512)
    # For tests on machines without AVX-512: the compiler splits each 64-byte vector in two.
    add_kernels(avx512 64 ${avx2_flags} -Wno-psabi)
    target_compile_definitions(fastclip_cpu PRIVATE FASTCLIP_EMULATE_AVX512)
  else()
    add_kernels(avx512 64 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endif()
