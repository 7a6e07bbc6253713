# shellcheck shell=bash
# Installs system packages and programs. Sourced by the scripts in tools/.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/shardtensor
BAZEL=$CACHE/bin/bazel
BAZEL_VERSION=7.7.1

say() { printf 'shardtensor: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# Succeeds if this user can install Debian packages. On a cluster, sudo exists but is not for us,
# and its use is logged, so call this only once something is known to be missing.
can_install_packages() {
  command -v apt-get >/dev/null || return 1
  [[ $EUID -eq 0 ]] && return 0
  command -v sudo >/dev/null || return 1
  [[ " $(id -Gn) " =~ \ (sudo|admin|wheel)\  ]] || sudo -n true 2>/dev/null
}

has_package() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]; }

# Installs those of the given Debian packages that are missing, or ends the script.
install_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    has_package "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  can_install_packages || die "these Debian packages are missing, and cannot be installed without" \
    "root and apt-get: ${missing[*]}. Load their equivalents, or see docs/clusters.md"
  say "installing with apt-get: ${missing[*]}"
  [[ $EUID -eq 0 ]] || as_root=(sudo)
  # One unreachable third-party source must not stop us; the install decides.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# Installs those of the given packages that are missing, as far as that is possible.
try_to_install_packages() {
  local package missing=()
  for package in "$@"; do
    has_package "$package" || missing+=("$package")
  done
  ((${#missing[@]})) && can_install_packages || return 0
  install_packages "${missing[@]}" && return 0
  # The distribution may lack some of them.
  for package in "${missing[@]}"; do
    install_packages "$package" || say "going on without $package"
  done
}

# install_programs PROGRAM[:PACKAGE]...: installs the package of each program that is not on PATH.
install_programs() {
  local entry packages=()
  for entry in "$@"; do
    command -v "${entry%%:*}" >/dev/null || packages+=("${entry#*:}")
  done
  install_packages "${packages[@]}"
}

# Prints the name of the first conda manager on PATH, or fails.
conda_manager() {
  local manager
  for manager in micromamba mamba conda; do
    command -v "$manager" >/dev/null && echo "$manager" && return 0
  done
  return 1
}

# conda_install PREFIX PACKAGE...: gives a conda-forge environment in the cache these packages, or
# fails. The file .complete lists what was last asked for, so a changed list takes effect.
conda_install() {
  local prefix=$1 manager action=install
  shift
  [[ -e $prefix/.complete && $(<"$prefix/.complete") == "$*" ]] && return 0
  manager=$(conda_manager) || return 1
  say "installing with $manager into $prefix: $*"
  if [[ ! -e $prefix/.complete ]]; then
    rm -rf "$prefix"
    action=create
  fi
  "$manager" "$action" -y -q -p "$prefix" --override-channels -c conda-forge "$@" >&2 &&
    echo "$*" >"$prefix/.complete"
}

# fetch_program PATH URL SHA256: downloads a program, unless it is there.
fetch_program() {
  local target=$1 url=$2 sha256=$3
  [[ -x $target ]] && return 0
  command -v curl >/dev/null || install_packages curl ca-certificates
  say "downloading $url"
  curl -fsSL --connect-timeout 30 --max-time 900 -o "$target.part" "$url" ||
    die "cannot download that; put micromamba, mamba or conda on PATH to use conda-forge instead"
  if [[ $(sha256sum <"$target.part") != "$sha256 "* ]]; then
    rm -f "$target.part"
    die "the download does not have the SHA-256 $sha256"
  fi
  chmod +x "$target.part"
  mv "$target.part" "$target"
}

fetch_bazel() {
  local url=https://github.com/bazelbuild/bazel/releases/download/$BAZEL_VERSION
  url+=/bazel-$BAZEL_VERSION-linux
  case $(uname -m) in
    x86_64) fetch_program "$1" "$url-x86_64" \
      115a1b62be95f29e5821d4dddffba1b058905a48019b499919c285e7f708d5e2 ;;
    aarch64) fetch_program "$1" "$url-arm64" \
      71df04ec724f1b577f1f47ec9a6b81d13f39683f6c3215cacf45fdaf40b2c5c1 ;;
    *) die "Bazel has no release for $(uname -m); put a Bazel 7 on PATH" ;;
  esac
}

# Installs buildifier, ruff and mypy into PREFIX/bin.
install_linters() {
  local prefix=$1 url=https://github.com/bazelbuild/buildtools/releases/download/v8.2.1/buildifier-linux
  local packages=(buildifier=8 ruff=0 mypy=1)
  conda_install "$prefix" "${packages[@]}" && return 0
  install_packages python3-venv
  say "installing with pip into $prefix: ruff mypy"
  /usr/bin/python3 -m venv --clear "$prefix"
  "$prefix/bin/pip" install -q 'ruff<1' 'mypy<2' >&2
  case $(uname -m) in
    x86_64) fetch_program "$prefix/bin/buildifier" "$url-amd64" \
      6ceb7b0ab7cf66fceccc56a027d21d9cc557a7f34af37d2101edb56b92fcfa1a ;;
    aarch64) fetch_program "$prefix/bin/buildifier" "$url-arm64" \
      3baa1cf7eb41d51f462fdd1fff3a6a4d81d757275d05b2dd5f48671284e9a1a5 ;;
    *) die "buildifier has no release for $(uname -m)" ;;
  esac
  echo "${packages[*]}" >"$prefix/.complete"
}

bazel_7_on_path() {
  local candidate
  while IFS= read -r candidate; do
    if [[ ! $candidate -ef $BAZEL && $("$candidate" --version 2>/dev/null) == "bazel 7."* ]]; then
      realpath "$candidate"
      return 0
    fi
  done < <(type -aP bazel)
  return 1
}

# Prints a script that runs the given Bazel.
bazel_launcher() {
  local prefix=${1%/bin/bazel}
  echo '#!/usr/bin/env bash'
  if [[ -x $prefix/bin/bazel-real && -d $prefix/lib/jvm ]]; then
    # conda-forge's build needs its own JDK and output root. Its wrapper splits arguments at spaces.
    printf 'export JAVA_HOME=%q\n' "$prefix/lib/jvm"
    # shellcheck disable=SC2016
    printf '[[ ${1-} == --version ]] && exec %q --version\n' "$prefix/bin/bazel-real"
    printf 'exec %q --output_user_root=%q "$@"\n' "$prefix/bin/bazel-real" "$prefix/share/bazel"
  else
    printf 'exec %q "$@"\n' "$1"
  fi
}

# Finds or installs Bazel 7 and leaves a launcher for it at $BAZEL.
install_bazel() {
  local found release=$CACHE/bazel-$BAZEL_VERSION
  mkdir -p "$CACHE/bin"
  if found=$(bazel_7_on_path); then
    :
  elif [[ ! -x $release ]] && conda_install "$CACHE/bazel" "bazel=$BAZEL_VERSION"; then
    found=$CACHE/bazel/bin/bazel
  else
    fetch_bazel "$release"
    found=$release
  fi
  bazel_launcher "$found" >"$BAZEL.$$"
  chmod +x "$BAZEL.$$"
  mv "$BAZEL.$$" "$BAZEL"
}
