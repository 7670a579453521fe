# The source lists, shared with the emulator in tests/.
file(GLOB_RECURSE JAX_OPS_HANDLERS CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/ops/handler.cc)
file(GLOB_RECURSE JAX_OPS_KERNELS CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/ops/*.cu)
# All that needs no GPU.
file(GLOB_RECURSE JAX_OPS_PLANS CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/ops/*.cc)
list(REMOVE_ITEM JAX_OPS_PLANS ${JAX_OPS_HANDLERS})

# Sets `result` to the folder of an installed Python package, without importing it.
function(find_python_package result name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
