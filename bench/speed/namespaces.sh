#!/usr/bin/env bash
# Runs a command on the first of two made-up hosts: network namespaces joined by a virtual cable,
# each with half of the CPUs. HOSTFILE lists both for mpirun, and NUM_CPUS counts the CPUs of both.
# Needs root.
set -euo pipefail
readonly net=10.213.77 last_cpu=$(($(nproc) - 1))
folder=$(mktemp -d)
trap 'ip netns del graft-$$-1; ip netns del graft-$$-2; rm -r "$folder"' EXIT

for host in 1 2; do ip netns add "graft-$$-$host"; done
ip link add cable netns "graft-$$-1" type veth peer name cable netns "graft-$$-2"
for host in 1 2; do
  ip -n "graft-$$-$host" address add "$net.$host/24" dev cable
  ip -n "graft-$$-$host" link set cable up
  ip -n "graft-$$-$host" link set lo up
  echo "$net.$host slots=1" >>"$folder/hosts"
done

# mpirun calls this as it would ssh: with a host, and the words of a shell command.
cat >"$folder/enter" <<END
#!/bin/sh
shift
exec ip netns exec graft-$$-2 taskset -c $((last_cpu / 2 + 1))-$last_cpu \
  unshare --uts sh -c "hostname second; \$*"
END
chmod +x "$folder/enter"

export NUM_CPUS=$((last_cpu + 1))
export HOSTFILE=$folder/hosts OMPI_MCA_plm_rsh_agent=$folder/enter OMPI_MCA_btl=self,tcp OMPI_MCA_pml=ob1
ip netns exec "graft-$$-1" taskset -c "0-$((last_cpu / 2))" unshare --uts sh -c 'hostname first; exec "$@"' - "$@"
