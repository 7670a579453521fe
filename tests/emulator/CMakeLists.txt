# The product's kernels, plans and handlers, compiled for the host. This folder comes first on the
# include path, so its device/ headers replace the CUDA ones.
cmake_minimum_required(VERSION 3.26)
project(emulator LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer, and stop at signed overflow" OFF)
set(PRODUCT ${CMAKE_CURRENT_SOURCE_DIR}/../../xla_ext)
include(${PRODUCT}/sources.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_library(emulator OBJECT buffers.cc library.cc scheduler.cc ${JAX_OPS_PLANS}
                            ${JAX_OPS_HANDLERS} ${JAX_OPS_KERNELS})
set_source_files_properties(${JAX_OPS_KERNELS} PROPERTIES LANGUAGE CXX)
set_source_files_properties(scheduler.cc PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")
target_include_directories(emulator PUBLIC . ${PRODUCT})
target_compile_options(emulator PUBLIC -O1 -fno-strict-aliasing)
if(SANITIZE)
  set(sanitizers -fsanitize=address,signed-integer-overflow -fno-sanitize-recover=all)
  # AddressSanitizer does not know the fibers' stacks.
  target_compile_options(emulator PUBLIC -g1 ${sanitizers} --param=asan-stack=0
                                         --param=asan-instrumentation-with-call-threshold=0)
  target_link_options(emulator PUBLIC ${sanitizers})
endif()

# Only the binding sees XLA's headers, so every JAX version shares the kernels' objects.
add_library(${NAME} MODULE ${PRODUCT}/ffi/bind.cc)
target_include_directories(${NAME} SYSTEM PRIVATE ${FFI_INCLUDE})
target_link_libraries(${NAME} PRIVATE emulator)
