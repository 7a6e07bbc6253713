# Reads the options SHARDTENSOR_NAME, and refuses settings that would silently do nothing.

set(shardtensor_options "")

# Declares SHARDTENSOR_`name`, whose first value may come from the environment, and sets `wanted` to
# ON, OFF or AUTO.
function(shardtensor_read_option name description)
  set(first "$ENV{SHARDTENSOR_${name}}")
  if(first STREQUAL "")
    set(first AUTO)
  endif()
  set(SHARDTENSOR_${name} "${first}" CACHE STRING "${description}")
  set_property(CACHE SHARDTENSOR_${name} PROPERTY STRINGS AUTO ON OFF)
  string(TOUPPER "${SHARDTENSOR_${name}}" value)
  if(value MATCHES "^(ON|TRUE|YES|1)$")
    set(value ON)
  elseif(value MATCHES "^(OFF|FALSE|NO|0)$")
    set(value OFF)
  elseif(NOT value STREQUAL "AUTO")
    message(FATAL_ERROR "SHARDTENSOR_${name} is \"${SHARDTENSOR_${name}}\". Set it to ON, OFF or AUTO.")
  endif()
  set(wanted ${value} PARENT_SCOPE)
endfunction()

shardtensor_read_option(AUTO "OFF leaves out each optional part that is not set to ON")
set(shardtensor_auto ${wanted})

# Declares the option SHARDTENSOR_`name`, and sets `problem` to the reason if it is not wanted.
macro(shardtensor_begin_option name)
  shardtensor_read_option(${name} "ON, OFF, or AUTO to include this part if it is found")
  set(problem "")
  if(wanted STREQUAL "OFF")
    set(problem "it is set to OFF")
  elseif(wanted STREQUAL "AUTO" AND shardtensor_auto STREQUAL "OFF")
    set(problem "SHARDTENSOR_AUTO is OFF")
  endif()
endmacro()

# Turns the option on unless there is a `problem`, which is an error if it was set to ON. `place`
# says where the part's libraries were found.
macro(shardtensor_end_option name place)
  list(APPEND shardtensor_options ${name})
  if(problem STREQUAL "")
    set(SHARDTENSOR_WITH_${name} 1)
    message(STATUS "shardtensor: including SHARDTENSOR_${name}: ${place}")
  elseif(wanted STREQUAL "ON")
    set(advice "")
    if(problem MATCHES "was not found$")
      set(advice " Add its prefix to CMAKE_PREFIX_PATH, or set the option to OFF.")
    endif()
    message(FATAL_ERROR "SHARDTENSOR_${name} is ON, but ${problem}.${advice}")
  else()
    set(SHARDTENSOR_WITH_${name} 0)
    message(STATUS "shardtensor: leaving out SHARDTENSOR_${name}: ${problem}")
  endif()
endmacro()

# Call this once every option has been declared.
function(shardtensor_refuse_misspelt_settings)
  get_cmake_property(names CACHE_VARIABLES)
  list(FILTER names INCLUDE REGEX "^SHARDTENSOR_")
  list(FILTER names EXCLUDE REGEX "_(HEADERS|LIBRARY)$")
  foreach(name IN LISTS names)
    string(REGEX REPLACE "^SHARDTENSOR_" "" option ${name})
    if(NOT option IN_LIST shardtensor_options AND NOT option MATCHES "^(AUTO|CUDA_ARCHS)$")
      unset(${name} CACHE)
      list(JOIN shardtensor_options ", " known)
      message(FATAL_ERROR "There is no option ${name}. The parts are ${known}.")
    endif()
  endforeach()
  # CMake would compile an unknown build type without optimising.
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  if(type AND NOT type MATCHES "^(NONE|DEBUG|RELEASE|RELWITHDEBINFO|MINSIZEREL)$"
      AND NOT CMAKE_CXX_FLAGS_${type})
    message(FATAL_ERROR "There is no build type ${CMAKE_BUILD_TYPE}. Choose Release or Debug.")
  endif()
endfunction()
