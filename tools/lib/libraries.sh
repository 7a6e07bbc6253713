# shellcheck shell=bash
# Installs the libraries of tools/libraries.txt. Sourced after install.sh.

LIBRARY_TABLE=$(dirname "${BASH_SOURCE[0]}")/../libraries.txt
FIND_LIBRARY=$(dirname "${BASH_SOURCE[0]}")/find_library.sh

# Prints the Debian package of each library that is wanted and missing, among the names that match.
missing_packages() {
  local name package option
  while read -r name _ _ _ package _; do
    [[ $name =~ ^($1)$ ]] || continue
    option=SHARDTENSOR_$name
    has_package "$package" || [[ ${!option-} == [Oo][Ff][Ff] ]] && continue
    [[ $name == [[:upper:]]* && ${SHARDTENSOR_AUTO-} == [Oo][Ff][Ff] && ${!option-} != [Oo][Nn] ]] &&
      continue
    # Debian's FFTW-MPI would bring Open MPI, and make that the system's MPI.
    [[ $name == FFTW_MPI ]] && ! has_package libopenmpi-dev && continue
    "$FIND_LIBRARY" "$name" &>/dev/null || echo "$package"
  done < <(grep '^[A-Za-z]' "$LIBRARY_TABLE") | sort -u
}

# install_libraries PATTERN: installs MPI and the libraries whose names match, or ends the script.
install_libraries() {
  local packages
  install_programs pkg-config
  if ! "$FIND_LIBRARY" mpi &>/dev/null; then
    [[ -z ${MPI_HOME-} ]] || die "MPI_HOME is \"$MPI_HOME\", which has no bin/mpicc that works"
    install_packages libopenmpi-dev openmpi-bin
  fi
  mapfile -t packages < <(missing_packages "$1")
  install_packages "${packages[@]}"
}

# Installs the libraries of the options, as far as that is possible.
try_to_install_optional_libraries() {
  local packages
  mapfile -t packages < <(missing_packages '[[:upper:]].*')
  try_to_install_packages "${packages[@]}"
}

# conda_environment PREFIX MPI: gives the conda-forge environment at PREFIX a compiler, the package
# MPI and the libraries. It is made if need be.
conda_environment() {
  local prefix=$1 mpi=$2 manager action=install packages
  manager=$(conda_manager) || die "--conda needs micromamba, mamba or conda on PATH"
  if [[ ! -d $prefix/conda-meta ]]; then
    [[ -z $(ls -A -- "$prefix") ]] ||
      die "\"$prefix\" has files and is no conda environment; choose a new folder"
    # The managers refuse a folder that exists, even if it is empty.
    rmdir -- "$prefix"
    action=create
  fi
  mapfile -t packages < <(awk '/^([A-Z]|absl)/ && $6 != "-" { print $6 }' "$LIBRARY_TABLE" | sort -u)
  say "installing a compiler, $mpi and the libraries with $manager into $prefix"
  "$manager" "$action" -y -q -p "$prefix" --override-channels -c conda-forge \
    cxx-compiler cmake make pkg-config "$mpi" "${packages[@]}" >&2
}
