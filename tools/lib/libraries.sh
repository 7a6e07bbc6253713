# shellcheck shell=bash
# Installs the libraries of tools/libraries.txt. Sourced after install.sh.

LIBRARY_TABLE=$(dirname "${BASH_SOURCE[0]}")/../libraries.txt
FIND_LIBRARY=$(dirname "${BASH_SOURCE[0]}")/find_library.sh

# install_libraries NAME...: installs MPI, and the Debian package of each library that is missing.
# The given names are required. The rest are installed only if that is possible.
install_libraries() {
  local name package option required=() optional=()
  install_programs pkg-config
  if ! "$FIND_LIBRARY" mpi &>/dev/null; then
    [[ -z ${MPI_HOME-} ]] || die "MPI_HOME is \"$MPI_HOME\", which has no bin/mpicc that works"
    install_packages libopenmpi-dev openmpi-bin
  fi
  while read -r name _ _ _ package _; do
    option=SHARDTENSOR_$name
    if has_package "$package" || [[ ${!option-} == [Oo][Ff][Ff] ]] || "$FIND_LIBRARY" "$name" &>/dev/null; then
      continue
    elif [[ " $* " == *" $name "* ]]; then
      required+=("$package")
    # Debian's FFTW-MPI would bring Open MPI, and make that the system's MPI.
    elif [[ $name != FFTW_MPI ]] || has_package libopenmpi-dev; then
      optional+=("$package")
    fi
  done < <(grep '^[A-Za-z]' "$LIBRARY_TABLE")
  if can_install_packages; then required+=("${optional[@]}"); fi
  install_packages "${required[@]}"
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
