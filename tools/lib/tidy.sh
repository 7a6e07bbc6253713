#!/usr/bin/env bash
# tidy.sh CACHE FILE...: runs clang-tidy from the repository's root. A file that passed is skipped
# until it, a header of ours that it includes, the settings or clang-tidy changes.
#
# Most of the time goes on the standard headers, so files are checked in batches. Those of a batch
# that fails, if only because their names clash, are then checked alone.
set -euo pipefail
cache=$1
shift
mkdir -p "$cache"

# shellcheck source=tools/lib/headers.sh
source tools/lib/headers.sh
include=$(mktemp -d)
trap 'rm -rf "$include"' EXIT
link_headers "$PWD" "$include"
mkdir "$include/system"

settings=$(cat .clang-tidy "$0" <(clang-tidy-19 --version) | sha256sum)
for name in mpi HDF5 LZF; do tools/lib/find_library.sh "$name"; done | sed -n 's/^header //p' |
  xargs -r -d '\n' ln -s -t "$include/system"
cuda_include=$(dirname "$(realpath "$(command -v nvcc || echo /usr/bin/nvcc)")")/../include
flags="-std=c++20 -I. -I$include -isystem$include/system -DOMPI_SKIP_MPICXX -fopenmp-simd"
flags+=" -DSHARDTENSOR_VERSION=__FILE__ -idirafter$cuda_include"
export cache include settings flags

# Prints the path of a marker file, which exists if the given source has passed.
mark_of() {
  local words
  read -ra words <<<"$flags"
  echo "$cache/$({
    echo "$settings"
    g++ -MM -MT '' "${words[@]}" "$1" | tr -d ':\134' | xargs cat
  } | sha256sum | cut -c 1-64)"
}

tidy_batch() {
  local words report file status=0 subject=$1
  read -ra words <<<"$flags"
  if (($# > 1)); then
    subject=$(mktemp -p "$include" XXXXXX.cc)
    printf '#include "%s"  // NOLINT(bugprone-suspicious-include)\n' "$@" >"$subject"
  fi
  if report=$(clang-tidy-19 --quiet --config-file=.clang-tidy "$subject" -- "${words[@]}" 2>&1); then
    for file in "$@"; do touch "$(mark_of "$file")"; done
  elif (($# > 1)); then
    echo "checking $# files alone, after: $(grep -m 1 'error:' <<<"$report")"
    for file in "$@"; do tidy_batch "$file" || status=1; done
  else
    echo "${report//$include\//}" | grep -v 'warnings.* generated'
    status=1
  fi
  return "$status"
}
export -f mark_of tidy_batch

# shellcheck disable=SC2016
printf '%s\n' "$@" | xargs -n 1 -P "$(nproc)" bash -c '[[ -e $(mark_of "$1") ]] || echo "$1"' tidy |
  sort | python3 tools/lib/tidy_batches.py | xargs -r -L 1 -P "$(nproc)" bash -c 'tidy_batch "$@"' tidy
