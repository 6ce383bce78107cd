#!/usr/bin/env bash
# Runs benchmarks/ranks.py as two machines: two network namespaces, joined by a virtual cable. Needs root.
# Usage: benchmarks/namespaces.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$2 prefix=offload-$$
cd "$(dirname "$0")/.."
trap 'ip netns delete $prefix-0; ip netns delete $prefix-1' EXIT
ip netns add $prefix-0
ip netns add $prefix-1
ip link add cable netns $prefix-0 type veth peer name cable netns $prefix-1
jobs=()
for node in 0 1; do
    ip -n $prefix-$node address add 192.0.2.$((node + 1))/24 dev cable
    ip -n $prefix-$node link set cable up
    ip -n $prefix-$node link set lo up
done
for node in 0 1; do
    GLOO_SOCKET_IFNAME=cable ip netns exec $prefix-$node "$python" -m torch.distributed.run \
        --nnodes 2 --node-rank $node --master-addr 192.0.2.1 --master-port 29500 \
        -m benchmarks.ranks --folder "$folder/node-$node" --interface cable &
    jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
