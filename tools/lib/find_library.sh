#!/usr/bin/env bash
# find_library.sh NAME: finds "mpi" or a name of tools/libraries.txt, for Bazel and tools/setup.
#
# It prints lines of "header PATH", "define MACRO" and "link FLAG". Each PATH is a file or folder
# that has to be put on the include path. If the library cannot be used, it says why and fails.
# It reads CC, MPI_HOME, CMAKE_PREFIX_PATH and PKG_CONFIG_PATH.
set -euo pipefail
name=$1
table=$(dirname "$(realpath "$0")")/../libraries.txt
# Bazel hides these from the compiler, so what they alone lead to would be missing in the build.
unset CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH

refuse() {
  echo "$*" >&2
  exit 1
}

IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH-}"
for prefix in "${prefixes[@]}"; do
  export PKG_CONFIG_PATH=${PKG_CONFIG_PATH:+$PKG_CONFIG_PATH:}$prefix/lib/pkgconfig:$prefix/lib64/pkgconfig:$prefix/share/pkgconfig
done

# Both Open MPI and MPICH answer -show, with a whole command of which only these flags matter.
mpi_command=$("${MPI_HOME:+$MPI_HOME/bin/}mpicc" -show 2>/dev/null) ||
  refuse "there is no mpicc on PATH or in MPI_HOME/bin"
mapfile -t mpi_flags < <(xargs -n 1 <<<"$mpi_command" | grep -E '^-[ILl]')
mpi_flags+=(-DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX)

flags_of_module() { pkg-config --cflags --libs "$1" | xargs -r -n 1 printf '%s\n'; }

# Prints the flags of one row of the table, a line each.
flags_of_row() {
  local header=$1 modules=$2 library=$3 module folder system_module='' prefix
  for module in ${modules//|/ }; do
    if [[ $module == - ]] || ! pkg-config --exists "$module" 2>/dev/null; then continue; fi
    folder=$(pkg-config --variable=pcfiledir "$module")
    if [[ ! $folder =~ ^/usr/(lib|share) ]]; then
      flags_of_module "$module"
      return
    fi
    system_module=${system_module:-$module}
  done
  # Only pkg-config knows the flags of these.
  if [[ $name == absl* || $name == catch2 ]]; then
    [[ -n $system_module ]] || refuse "pkg-config does not find $modules"
  else
    for prefix in "${prefixes[@]}"; do
      [[ -e $prefix/include/$header ]] || continue
      [[ $library == - ]] || compgen -G "$prefix/lib*/lib$library.*" >/dev/null || continue
      printf '%s\n' "-I$prefix/include" "-L$prefix/lib" "-L$prefix/lib64"
      system_module=''
      break
    done
  fi
  if [[ -n $system_module ]]; then
    flags_of_module "$system_module"
  elif [[ $library != - ]]; then
    echo "-l$library"
  fi
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
headers=()
if [[ $name == mpi ]]; then
  headers=(mpi.h)
  flags=("${mpi_flags[@]}")
else
  while read -r row_name row_headers modules library _; do
    [[ $row_name == "$name" ]] || continue
    IFS=, read -ra row_headers <<<"$row_headers"
    headers+=("${row_headers[@]}")
    flags_of_row "${row_headers[0]}" "$modules" "$library" >>"$scratch/flags"
  done <"$table"
  mapfile -t flags <"$scratch/flags"
fi

# The loader needs a run path to any library that is not the distribution's.
run_paths() {
  local flag
  for flag in "$@"; do
    if [[ $flag == -L* && $flag != -L/usr/lib* ]]; then echo "-Wl,-rpath,${flag#-L}"; fi
  done
}
mapfile -t all_run_paths < <(run_paths "${flags[@]}" "${mpi_flags[@]}")

compiler=("${CC:-gcc}" -x c++ -std=c++20)
printf '%s\n' "${headers[@]}" | sed -n '/\/$/!s/.*/#include <&>/p' >"$scratch/headers.cc"
included=$("${compiler[@]}" -M "$scratch/headers.cc" "${flags[@]}" "${mpi_flags[@]}" 2>/dev/null) ||
  refuse "${headers[*]} cannot be included"
"${compiler[@]}" - -o "$scratch/probe" -Wl,--no-as-needed "${flags[@]}" "${mpi_flags[@]}" \
  "${all_run_paths[@]}" <<<'int main() {}' 2>/dev/null || refuse "it cannot be linked with: ${flags[*]}"
loaded=$(ldd "$scratch/probe" 2>&1) || true
# Two MPIs in one process would crash.
mpi_file='libmpi(ch|_cray|_gnu[_0-9]*|_ibm|_intel)?\.so'
(($(grep -cE "^\s*$mpi_file" <<<"$loaded") < 2)) || refuse "it was built for another MPI"
# It may also bring an older copy of a library than the MPI needs, such as libibverbs.
if clash=$(grep -m 1 -o ' /.*version .* not found.*' <<<"$loaded"); then
  refuse "it cannot be loaded together with the MPI:$clash"
fi

for flag in "${flags[@]}"; do
  case $flag in
    -I*)
      folder=${flag#-I}
      folder=${folder%/}
      {
        printf '%s\n' "${headers[@]}"
        xargs -n 256 printf '%s\n' <<<"${included//\\$'\n'/}" |
          awk -v start="$folder/" 'index($0, start) == 1 { print substr($0, length(start) + 1) }'
      } | cut -d / -f 1 | sort -u | while read -r entry; do
        if [[ -e $folder/$entry ]]; then echo "header $folder/$entry"; fi
      done
      ;;
    -D*) echo "define ${flag#-D}" ;;
    -[Ll]* | -Wl,* | -pthread | /*) echo "link $flag" ;;
  esac
done
run_paths "${flags[@]}" | sed 's/^/link /'
