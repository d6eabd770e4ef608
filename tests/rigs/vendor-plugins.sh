#!/bin/bash
# Run a command with a network plugin for NCCL installed wherever a machine tree has one.
#
#   vendor-plugins.sh TREE PLUGIN CMD [ARG...]
#
# busbw reads the tree, but the loader reads the real /opt, /usr/local and ld.so.cache. Only CMD
# sees the change. Needs root.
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
        cp "$plugin" "$stage/$file"
    done < <(cd "$tree" && find "$top" -name 'libnccl-net*.so')
    mount -t overlay overlay -o "lowerdir=$stage/$top:/$top" "/$top"
done
if [[ -d $tree/etc/ld.so.conf.d ]]; then
    cat /etc/ld.so.conf "$tree"/etc/ld.so.conf.d/*.conf >"$stage/ld.so.conf"
    # ldconfig keeps notes there.
    [[ ! -d /var/cache/ldconfig ]] || mount -t tmpfs notes /var/cache/ldconfig
    /sbin/ldconfig -X -f "$stage/ld.so.conf" -C "$stage/ld.so.cache"
    mount --bind "$stage/ld.so.cache" /etc/ld.so.cache
fi
exec "$@"
