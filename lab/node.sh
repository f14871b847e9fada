#!/bin/sh
# Process 1 of a lab node, already in namespaces and cgroups of its own.
# Usage: node.sh NAME ADDRESS FOLDER SHARED BIN HIERARCHY...
set -eu
name=$1 address=$2 folder=$3 shared=$4 bin=$5
shift 5

echo "$name" > /proc/sys/kernel/hostname
mount -t tmpfs tmpfs /run
mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
mkdir -p /var/lib/shared
mount --bind "$shared" /var/lib/shared

# A sysfs shows the network cards of whoever mounted it.
mount -t sysfs sysfs /sys
# Mounted afresh in a cgroup namespace, each hierarchy's root is this node's own group.
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy; do
    point=/sys/fs/cgroup/${hierarchy#name=}
    mkdir "$point"
    case $hierarchy in name=*) hierarchy=none,$hierarchy ;; esac
    mount -t cgroup -o "$hierarchy" cgroup "$point"
done

# The kubelet insists on these machine-wide values. Show it plain files, and change nothing.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp /run/sysctl.XXXXXX)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

# Simulated GPUs put a wrapper of runc into the node's own bin.
PATH=$folder/bin:$PATH containerd --config "$folder/containerd.toml" > /var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
"$bin/kubelet" --config "$folder/kubelet.json" --kubeconfig "$folder/../$name.kubeconfig" \
    --node-ip "$address" > /var/log/kubelet.log 2>&1 &
"$bin/kube-proxy" --config "$folder/kube-proxy.json" > /var/log/kube-proxy.log 2>&1 &
wait
