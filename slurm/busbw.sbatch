#!/usr/bin/env bash
# Run one of busbw's executables with a rank for each GPU. With no arguments, it runs busbw suite.
#
#   sbatch --nodes 4 --gpus-per-node 8 slurm/busbw.sbatch [PROGRAM [ARGUMENT...]]
#
#   BUSBW_IMAGE           run in this container, through pyxis: a .sqsh file or REGISTRY#IMAGE:TAG
#   BUSBW_RESULTS         the folder for NAME-JOBID.json [default: the current one]
#   BUSBW_RANKS_PER_NODE  if not one for each GPU
#   BUSBW_MPI             srun's --mpi [default: pmix]
#
#SBATCH --job-name=busbw
#SBATCH --output=%x-%j.out
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-requeue
set -euo pipefail

say() { echo "# busbw.sbatch: $*" >&2; }
refuse() {
    say "error: $*"
    exit 2
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "submit this with sbatch, or run it inside salloc."
(($#)) || set -- busbw suite
# srun would end rank 0 before it has spoken if another ended first, and report that as the result.
srun=(srun --mpi="${BUSBW_MPI:-pmix}" --cpu-bind=none --kill-on-bad-exit=0 --wait=60 --export=ALL)
export PMIX_MCA_gds=${PMIX_MCA_gds:-hash}

# It may be like h100:8.
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-0}}
[[ $gpus =~ ^([^,:]+:)*([0-9]+)$ ]] || refuse "cannot count the GPUs in $gpus. Ask for one type."
gpus=${BASH_REMATCH[2]}
if [[ -z ${SLURM_GPUS_PER_NODE:-} && -n ${SLURM_GPUS:-}${SLURM_GPUS_PER_TASK:-} ]]; then
    refuse "nodes might get different numbers of GPUs. Ask for them with --gpus-per-node."
fi
((gpus == 0)) || export BUSBW_REQUIRE_GPU=1
ranks=${BUSBW_RANKS_PER_NODE:-${gpus#0}}
if [[ -n $ranks ]]; then
    [[ $ranks =~ ^[1-9][0-9]{0,3}$ ]] || refuse "BUSBW_RANKS_PER_NODE must be a number from 1 to 9999."
    srun+=(--ntasks-per-node="$ranks" --ntasks=$((ranks * SLURM_JOB_NUM_NODES)))
fi

folder=${BUSBW_RESULTS:-.}
mkdir -p -- "$folder" || refuse "cannot make the folder $folder. Set BUSBW_RESULTS."
folder=$(realpath -- "$folder")
result=$folder/${SLURM_JOB_NAME//[^[:alnum:]._-]/_}-$SLURM_JOB_ID.json

if [[ -n ${BUSBW_IMAGE:-} ]]; then
    [[ $folder != *[,:]* ]] || refuse "pyxis cannot mount $folder. Set BUSBW_RESULTS to a path without , or :"
    mounts=$folder:$folder
    [[ ! -e ${BUSBW_SYSROOT:-}/dev/gdrdrv ]] || mounts+=,/dev/gdrdrv:/dev/gdrdrv
    # The image's own value of a variable wins, unless the variable is named here.
    names=$(compgen -e | grep -E '^(BUSBW_|NCCL_|OFI_|FI_|UCX_|CUDA_|RDMAV_|OMPI_MCA_|PMIX_MCA_)' | paste -sd ,)
    srun+=(--container-image="$BUSBW_IMAGE" --container-mounts="$mounts" --container-workdir="$folder"
        --container-env="$names" --no-container-remap-root)
else
    program=$(PATH=$PATH:$PWD/target/release type -P -- "$1") ||
        refuse "$1 is neither in PATH nor in target/release. Give its path, or set BUSBW_IMAGE."
    set -- "$program" "${@:2}"
fi

# How this command gives its Record: in a file, on standard output, or not at all.
case ${1##*/}:${2:-} in
busbw:suite) record=suite ;;
busbw:doctor) record=printed ;;
busbw:*) record=none ;;
*) record=saved ;;
esac
for argument; do
    case $record:$argument in
    *:-h | *:--help | *:--version | *:-l | *:--list | *:--prebuild* | printed:--format*) record=none ;;
    esac
done

# At the time limit, rank 0 saves what it has, and this script goes on to report it.
trap : TERM
code=0
case $record in
none) exec "${srun[@]}" "$@" ;;
printed) "${srun[@]}" "$@" --format json | tee "$result" || code=$? ;;
*) "${srun[@]}" "$@" --save "$result" || code=$? ;;
esac

# A suspect without a host is a switch or a path, which draining a node would not mend.
# shellcheck disable=SC2016
drain_commands='
    def short: split(".")[0];
    [$nodes | split("\n")[] | split(" ") | select(length == 2)] as $nodes
    | [.suspects[] | select(.host != null)] | group_by(.host)[] | .[0].host as $host
    | ($nodes | map(select(.[1] == $host)) + map(select(.[1] | short == ($host | short))))[0][0] as $node
    | (map([.device // empty, .reason] | join(": ")) | join("; ") | gsub("[[:cntrl:]]"; " ")) as $reason
    | if $node then "scontrol update NodeName=\($node) State=DRAIN Reason=\("busbw job \($job): \($reason)" | @sh)"
      else "# No node of this job has the host name \($host | tojson): \($reason)" end'

status=$(sed -n 's/^  "status": "\([a-z]*\)",$/\1/p' "$result" 2>/dev/null || true)
if [[ -z $status ]]; then
    say "the job left no Record."
else
    say "the Record is in $result: $status."
    if ! grep -q '^  "suspects": \[\]' "$result"; then
        nodes=$(sinfo --all --noheader --Node --nodes="$SLURM_JOB_NODELIST" --format='%N %n' || true)
        if ! commands=$(jq -r --arg nodes "$nodes" --arg job "$SLURM_JOB_ID" "$drain_commands" "$result"); then
            say "the Record has suspects. With jq, the commands to drain them would be listed here."
        elif [[ -n $commands ]]; then
            say "nothing was drained. To drain the suspects:"
            echo "$commands" >&2
        fi
    fi
fi
# Nothing passes without a finished Record, and srun's own exit codes are not the suite's verdicts.
case $status:$record:$code in
*:suite:2 | passed:*:0 | inconclusive:*:0 | failed:suite:1 | inconclusive:suite:3) exit "$code" ;;
*:suite:* | *:0) exit 4 ;;
*) exit "$code" ;;
esac
