#!/usr/bin/env bash
# launch.sh RANKS PROGRAM [ARGS]: runs a test under mpirun on loopback, or directly if RANKS is 0.
# With SHARDTENSOR_TEST_RANKS_PER_HOST, each so many ranks get a host name of their own.
set -euo pipefail
ranks=$1
shift
[[ $ranks == 0 ]] && exec "$@"

# Bazel runs this script from a link in the runfiles, under the name of the test.
launch=${TEST_SRCDIR:+$TEST_SRCDIR/$TEST_WORKSPACE/tools/lib/launch}
launch=${launch:-$(dirname "$(realpath "$0")")/../../tools/lib/launch}

# MPI libraries leak.
[[ -v ASAN_OPTIONS ]] && ASAN_OPTIONS+=:detect_leaks=0

namespace=()
if [[ ${SHARDTENSOR_TEST_RANKS_PER_HOST-} ]]; then
  namespace=(unshare --map-root-user)
  export GLOO_SOCKET_IFNAME=lo
  # shellcheck disable=SC2016
  set -- unshare --uts sh -c \
    'rank=${OMPI_COMM_WORLD_RANK-$PMI_RANK}
     hostname "host$((rank / SHARDTENSOR_TEST_RANKS_PER_HOST))" && exec "$@"' sh "$@"
fi

# Traffic stays in shared memory and on loopback, and a waiting rank gives up its core. Each MPI
# ignores the variables of the others.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_orte_execute_quiet=0
# Open MPI 5 refuses to listen on loopback alone, but on one host it has no daemon to talk to.
export PRTE_MCA_prte_execute_quiet=0
export HYDRA_LAUNCHER=fork HYDRA_IFACE=lo UCX_TLS=self,sm FI_PROVIDER=tcp FI_TCP_IFACE=lo
export MPIR_CVAR_ENABLE_HEAVY_YIELD=1

# Open MPI puts sockets under TMPDIR, so its path has to be short.
scratch=$(mktemp -d /tmp/st.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
TMPDIR=$scratch HOME=${HOME:-$scratch} timeout --kill-after 5 280 "${namespace[@]}" \
  "$launch" "$ranks" "$@" </dev/null
