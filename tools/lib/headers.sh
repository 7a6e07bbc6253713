# shellcheck shell=bash
# Sourced by scripts that read our headers without Bazel.

# link_headers ROOT FOLDER: gives FOLDER the headers under the names that they are included by.
link_headers() {
  mkdir -p "$2/shardtensor"
  ln -s "$1"/{base,collectives,mesh,planner} "$1"/shardtensor/* "$2/shardtensor"
}

# installed_headers FOLDER: prints the names of the public headers in a FOLDER that link_headers has
# filled. They are those that the entry points include, and cuda.h, which adds none.
installed_headers() {
  local rules
  rules=$(cd "$1" && mpicxx -std=c++20 -MM -MT '' -I. -x c++ shardtensor/io.h shardtensor/mpi.h) ||
    return
  tr ' ' '\n' <<<"$rules shardtensor/cuda.h" | grep '^shardtensor/' | sort -u
}
