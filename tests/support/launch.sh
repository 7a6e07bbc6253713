#!/usr/bin/env bash
# launch.sh RANKS PROGRAM [ARGS]: runs a test under mpirun on loopback, or directly if RANKS is 0.
# With SHARDTENSOR_TEST_RANKS_PER_HOST, each so many ranks get a host name of their own.
set -euo pipefail
ranks=$1
shift
[[ $ranks == 0 ]] && exec "$@"

# Open MPI leaks.
[[ -v ASAN_OPTIONS ]] && ASAN_OPTIONS+=:detect_leaks=0

namespace=()
if [[ ${SHARDTENSOR_TEST_RANKS_PER_HOST-} ]]; then
  namespace=(unshare --map-root-user)
  export GLOO_SOCKET_IFNAME=lo
  # shellcheck disable=SC2016
  set -- unshare --uts sh -c \
    'hostname "host$((OMPI_COMM_WORLD_RANK / SHARDTENSOR_TEST_RANKS_PER_HOST))" && exec "$@"' sh "$@"
fi

# Open MPI puts sockets under TMPDIR, so its path has to be short.
scratch=$(mktemp -d /tmp/st.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
TMPDIR=$scratch HOME=${HOME:-$scratch} timeout --kill-after 5 280 "${namespace[@]}" \
  mpirun -n "$ranks" --allow-run-as-root --oversubscribe --bind-to none --stdin none \
  --mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 "$@"
