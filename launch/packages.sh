# shellcheck shell=bash
# Sourced by the scripts that install what they need.

# shellcheck disable=SC2034
BUILD_PACKAGES=(build-essential cmake pkg-config libclang-dev libopenmpi-dev openmpi-bin)

# Install those of the named Debian packages that are missing. Where that cannot be done, list
# them and fail.
install_packages() {
    local package missing=() as_root=()
    for package in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    if ((${#missing[@]} == 0)) || [[ ${BUSBW_SKIP_INSTALL:-0} == 1 ]]; then
        return
    fi
    ((EUID == 0)) || as_root=(sudo)
    if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true 2>/dev/null; then
        echo "These Debian packages, or their equivalents, are needed: ${missing[*]}" >&2
        echo "Install them, then run this again with BUSBW_SKIP_INSTALL=1." >&2
        return 1
    fi
    echo "Installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

require_cargo() {
    command -v cargo >/dev/null && return
    echo "Rust 1.94 or later is needed, and cargo is not in PATH. See https://rustup.rs" >&2
    return 1
}
