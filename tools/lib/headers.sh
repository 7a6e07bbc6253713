# shellcheck shell=bash
# Sourced by scripts that read our headers without Bazel or CMake.

# link_headers ROOT FOLDER: gives FOLDER the headers under the names that they are included by. Its
# build_options.h has every option on.
link_headers() {
  mkdir -p "$2/shardtensor"
  ln -s "$1"/{base,collectives,mesh,planner} "$1"/shardtensor/* "$2/shardtensor"
  { echo CUDA && grep -oE '^[A-Z]\w+' "$1/tools/libraries.txt"; } | uniq |
    sed 's/.*/#define SHARDTENSOR_WITH_& 1/' >"$2/shardtensor/build_options.h"
}
