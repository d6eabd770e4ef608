#!/bin/bash
# Run a command with a network plugin for NCCL installed wherever a machine tree has one.
#
#   vendor-plugins.sh TREE PLUGIN CMD [ARG...]
#
# busbw reads the tree, but the loader reads the real /opt and /usr/local. Only CMD sees the change.
# Needs root.
set -euo pipefail

if [[ -z ${RIG_HAS_MOUNTS:-} ]]; then
    RIG_HAS_MOUNTS=1 exec unshare --mount "$0" "$@"
fi
tree=$1 plugin=$2
shift 2
stage=$(mktemp -d)
for top in opt usr/local; do
    [[ -d $tree/$top ]] || continue
    mkdir -p "$stage/$top"
    while read -r file; do
        mkdir -p "$stage/${file%/*}"
        ln -s "$plugin" "$stage/$file"
    done < <(cd "$tree" && find "$top" -name 'libnccl-net*.so')
    mount -t overlay overlay -o "lowerdir=$stage/$top:/$top" "/$top"
done
exec "$@"
