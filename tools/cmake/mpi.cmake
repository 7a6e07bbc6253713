# Finds MPI, and defines the target MPI::MPI_CXX.

function(shardtensor_find_mpi)
  set(home "$ENV{MPI_HOME}")
  if(MPI_HOME)
    set(home "${MPI_HOME}")
  endif()
  if(home AND NOT MPI_CXX_COMPILER)
    find_program(MPI_CXX_COMPILER mpicxx PATHS "${home}/bin" NO_DEFAULT_PATH)
    if(NOT MPI_CXX_COMPILER)
      message(FATAL_ERROR "MPI_HOME is \"${home}\", which has no bin/mpicxx. Correct or unset it.")
    endif()
  elseif(home AND DEFINED SHARDTENSOR_FIRST_MPI_HOME
      AND NOT home STREQUAL SHARDTENSOR_FIRST_MPI_HOME)
    message(FATAL_ERROR "MPI_HOME is now \"${home}\", but this folder is set up for "
      "${MPI_CXX_COMPILER}. Build in a new folder, or delete CMakeCache.txt.")
  endif()
  if(home)
    # FindMPI would take the libraries of any other MPI in CMAKE_PREFIX_PATH.
    set(CMAKE_FIND_USE_CMAKE_PATH OFF)
    set(CMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH OFF)
  endif()
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  if(home OR NOT DEFINED SHARDTENSOR_FIRST_MPI_HOME)
    set(SHARDTENSOR_FIRST_MPI_HOME "${home}" CACHE INTERNAL "")
  endif()
  set(MPI_CXX_LIBRARIES "${MPI_CXX_LIBRARIES}" PARENT_SCOPE)
endfunction()

shardtensor_find_mpi()
