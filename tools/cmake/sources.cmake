# Lists and compiles the sources.

# Headers are included as "shardtensor/...", so this folder links to them under those names.
set(shardtensor_include "${PROJECT_BINARY_DIR}/include")
file(GLOB entries CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/shardtensor/*")
foreach(folder base collectives mesh planner)
  list(APPEND entries "${PROJECT_SOURCE_DIR}/${folder}")
endforeach()
file(MAKE_DIRECTORY "${shardtensor_include}/shardtensor")
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK "${entry}" "${shardtensor_include}/shardtensor/${name}" SYMBOLIC)
endforeach()
# These two files hide a build folder inside the checkout from Bazel and from Git.
file(TOUCH "${shardtensor_include}/shardtensor/DONT_FOLLOW_SYMLINKS_WHEN_TRAVERSING_THIS_DIRECTORY_VIA_A_RECURSIVE_TARGET_PATTERN")
cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${PROJECT_BINARY_DIR}" is_inside)
if(is_inside AND NOT EXISTS "${PROJECT_BINARY_DIR}/.gitignore")
  file(WRITE "${PROJECT_BINARY_DIR}/.gitignore" "*\n")
endif()

function(shardtensor_write_build_options)
  set(text "#pragma once\n")
  foreach(name IN LISTS shardtensor_options)
    string(APPEND text "#define SHARDTENSOR_WITH_${name} ${SHARDTENSOR_WITH_${name}}\n")
  endforeach()
  file(CONFIGURE OUTPUT "${shardtensor_include}/shardtensor/build_options.h" CONTENT "${text}")
endfunction()

# Gives `file` the flags that the BUILD.bazel of its folder gives `source`, where the reasons are.
function(shardtensor_set_flags file source)
  set(optimize "$<$<NOT:$<CONFIG:Debug,MinSizeRel,None>>:-O3>")
  if(source MATCHES "^base/")
    set(flags ${optimize} -fno-plt)
  elseif(source MATCHES "^shardtensor/kernels/cpu/")
    set(flags ${optimize} -fno-math-errno)
  elseif(source MATCHES "^shardtensor/(solvers|stencil)/")
    set(flags ${optimize})
  elseif(source MATCHES "^tools/bench/wave_case")
    set(flags -UNDEBUG -ffp-contract=fast)
  elseif(source MATCHES "^tools/bench/wave_by_hand")
    set(flags ${optimize} -ffp-contract=fast)
  else()
    return()
  endif()
  set_source_files_properties("${file}" PROPERTIES COMPILE_OPTIONS "${flags}")
endfunction()

# Sets `files` to what has to be compiled for `sources`. Those of one folder are joined, 8 to a
# file, since most of the time to compile one goes on its headers. CMake's own unity builds would
# leave out every source that has flags.
function(shardtensor_batch_sources)
  set(first "")
  set(last "")
  set(files "")
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" directives REGEX "^using namespace|^#define HWY_TARGET_INCLUDE")
    # Bazel does not join these either.
    if(directives MATCHES HWY OR source MATCHES
        "^(collectives/transports/|shardtensor/kernels/cuda/|tools/bench/wave_|examples/)")
      list(APPEND files "${source}")
      shardtensor_set_flags("${source}" "${source}")
    elseif(directives)
      # Files with a using-directive come last, so that it cannot reach a file that lacks it.
      list(APPEND last "${source}")
    else()
      list(APPEND first "${source}")
    endif()
  endforeach()
  set(batches "")
  foreach(source IN LISTS first last)
    cmake_path(GET source PARENT_PATH folder)
    list(LENGTH in_${folder} count)
    list(APPEND in_${folder} "${source}")
    math(EXPR index "${count} / 8")
    list(APPEND batches "${folder}/batch_${index}")
    string(APPEND text_${folder}/batch_${index} "#include \"${PROJECT_SOURCE_DIR}/${source}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES batches)
  foreach(batch IN LISTS batches)
    set(file "${PROJECT_BINARY_DIR}/batches/${batch}.cc")
    set(text "${text_${batch}}")
    file(CONFIGURE OUTPUT "${file}" CONTENT "@text@" @ONLY)
    list(APPEND files "${file}")
    shardtensor_set_flags("${file}" "${batch}")
  endforeach()
  set(files "${files}" PARENT_SCOPE)
endfunction()

# shardtensor_objects(TARGET PATH... [EXCLUDE REGEX]) compiles the given files, and every source
# under the given folders.
function(shardtensor_objects target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCLUDE "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS REPLACE "^[^.]+$" "\\0/*.cc" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${patterns})
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${arg_EXCLUDE}")
  endif()
  shardtensor_batch_sources()

  add_library(${target} OBJECT ${files})
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON
    CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET default
    POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  target_include_directories(${target} PRIVATE "${shardtensor_include}")
  target_compile_definitions(${target} PRIVATE SHARDTENSOR_VERSION="${PROJECT_VERSION}")
  # A host's flags, or its compiler's defaults, may ask for fast maths, which breaks the checks for
  # NaN. With no build type, CMake would not optimise.
  target_compile_options(${target} PRIVATE -fno-fast-math -ffp-contract=off
    -fno-semantic-interposition -fopenmp-simd "$<$<CONFIG:>:-O2;-DNDEBUG>")
  # GCC gives this warning by default, and wrongly for some vectors.
  target_compile_options(${target} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-Wno-free-nonheap-object>")
endfunction()

# Links `objects` into a library that exports only the public interface.
function(shardtensor_shared_library target objects)
  set(exports "${PROJECT_SOURCE_DIR}/tools/package/exports.map")
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE ${objects})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,defs
    LINKER:--as-needed)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${exports}"
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib" BUILD_RPATH "${shardtensor_run_path}"
    INSTALL_RPATH "$ORIGIN;${shardtensor_run_path}" INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()
