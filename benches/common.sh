# shellcheck shell=bash
# What the comparisons share. Each keeps its samples in files below $work, one number to a line.
# shellcheck source=launch/packages.sh
source launch/packages.sh

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# build EXECUTABLE..., and put them in PATH.
build() {
    require_cargo
    install_packages "${BUILD_PACKAGES[@]}" jq time
    cargo build --locked --release "${@/#/--bin=}"
    PATH=$(realpath "${CARGO_TARGET_DIR:-target}")/release:$PATH
}

# Show a command's standard error only if it fails.
quietly() {
    "$@" 2>"$work/stderr" || { cat "$work/stderr" >&2 && false; }
}

median() {
    jq -s 'sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2' "$work/$1"
}

heading() {
    echo '| What | busbw | Against | Ratio | Target |'
    echo '|---|---|---|---|---|'
}

# ratio WHAT UNIT OURS THEIRS TARGET
ratio() {
    local ours theirs
    ours=$(median "$3") theirs=$(median "$4")
    printf '| %s | %.2f %s | %.2f %s | %.3f | %s |\n' \
        "$1" "$ours" "$2" "$theirs" "$2" "$(jq -n "$ours / $theirs")" "$5"
}
