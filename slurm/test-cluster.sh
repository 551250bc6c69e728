#!/usr/bin/env bash
# A throw-away Slurm cluster on one machine (Debian, root).
#
#   test-cluster.sh up [--accounting] [DIR]   start; does nothing if already up with these settings
#   test-cluster.sh env [DIR]                 print exports: eval "$(test-cluster.sh env DIR)"
#   test-cluster.sh down [DIR]                stop every daemon and job; logs stay in DIR/log
#
# DIR defaults to $CLUSTER_DIR. Other settings, read by `up`:
#   CLUSTER_NODES (2), CLUSTER_CPUS (16 a node), CLUSTER_GPUS (2 fake ones a node),
#   CLUSTER_MAX_ARRAY_SIZE (20), CLUSTER_EXTRA_CONF (lines appended to slurm.conf).
#
# DIR/small-disk is a 64 MB file system that the jobs share, for tests of a full disk.
#
# slurmdbd listens on every interface, and so may a job, so the cluster lives in
# private namespaces that have only loopback. `env` puts client wrappers on PATH
# that enter them; `DIR/bin/in-cluster COMMAND` runs anything else there.
set -euo pipefail

readonly CLIENTS=(sacct sacctmgr salloc sbatch scancel scontrol sinfo squeue srun)
readonly SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin

die() { echo "test-cluster.sh: $*" >&2; exit 1; }

wait_for() {
    local what=$1 deadline=$((SECONDS + 60))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting for $what; see $dir/log"
        sleep 0.1
    done
}

install_packages() {
    local package missing=() packages=(slurmctld slurmd slurm-client munge iproute2 tini)
    if $accounting; then packages+=(slurmdbd mariadb-server); fi
    for package in "${packages[@]}"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}"
} >&2

# The pid file names the cluster's init process; a stale file does not match.
is_up() {
    [[ -s $dir/init.pid ]] &&
        grep -qxzF "CLUSTER_INIT=$dir" "/proc/$(<"$dir/init.pid")/environ" 2>/dev/null
}

# Runs a command beside the daemons, free of the caller's SLURM_* variables.
inside() {
    env -i PATH=$SYSTEM_PATH SLURM_CONF="$dir/etc/slurm.conf" \
        nsenter --target "$(<"$dir/init.pid")" --net --mount --pid -- "$@" </dev/null
}

write_slurm_conf() {
    cat <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
# A requeued job waits cred_expire seconds (default 120) before it may start again.
AuthInfo=socket=$dir/run/munge.sock,cred_expire=10
StateSaveLocation=$dir/state/slurmctld
SlurmdSpoolDir=$dir/state/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/slurmd-%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none

# No cgroups: CPUs, memory and GPUs are scheduled but not enforced.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu

SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
MaxArraySize=$max_array_size
KillWait=5
SlurmdTimeout=20
ReturnToService=2

# A job in "high" requeues the jobs in "main" that are in its way.
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF

NodeName=DEFAULT CPUs=$cpus RealMemory=64000 Gres=gpu:$gpus
CONF
    local i
    for ((i = 1; i <= nodes; i++)); do
        echo "NodeName=n$i NodeHostname=n$i NodeAddr=127.0.0.1 Port=$((17000 + i))"
    done
    if $accounting; then
        cat <<CONF

AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$dir/run/munge.sock
AccountingStorageEnforce=limits
AccountingStorageTRES=gres/gpu
CONF
    fi
    echo "${CLUSTER_EXTRA_CONF:-}"
}

write_config() {
    write_slurm_conf >"$dir/etc/slurm.conf"
    # Slurm sets CUDA_VISIBLE_DEVICES only for GPUs that have a device file.
    local i
    for ((i = 0; i < gpus; i++)); do
        mknod "$dir/state/gpu$i" c 1 3
        echo "Name=gpu File=$dir/state/gpu$i"
    done >"$dir/etc/gres.conf"
    # Jobs look one another up by node name.
    cat >"$dir/etc/hosts" <<HOSTS
127.0.0.1 localhost $(hostname) $(hostname -s) $(seq -s ' ' -f 'n%g' "$nodes")
::ffff:127.0.0.1 localhost
HOSTS
}

start_namespaces() {
    # The pid is read before /proc is replaced, so it is valid outside the cluster.
    # shellcheck disable=SC2016
    env -i PATH=$SYSTEM_PATH CLUSTER_INIT="$dir" setsid --fork unshare --net --mount --pid --fork sh -ec '
        read -r pid _ </proc/self/stat
        mount -t proc proc /proc
        mount --bind "$CLUSTER_INIT/etc/hosts" /etc/hosts
        ip link set lo up
        # Slurm resolves no address on a host whose only one is 127.0.0.1.
        ip address add 127.0.0.2/8 dev lo
        echo "$pid" >"$CLUSTER_INIT/init.pid"
        exec tini -- sleep infinity' </dev/null >"$dir/log/init.log" 2>&1
    wait_for "the namespaces" is_up
}

write_clients() {
    local pid net client
    pid=$(<"$dir/init.pid")
    net=$(readlink "/proc/$pid/ns/net")
    cat >"$dir/bin/in-cluster" <<SCRIPT
#!/bin/sh
# Without SLURM_CONF a Slurm client searches DNS for a controller.
export SLURM_CONF=$dir/etc/slurm.conf
[ -e $dir/init.pid ] || { echo "the cluster in $dir is down" >&2; exit 1; }
[ "\$(readlink /proc/self/ns/net)" = "$net" ] && exec "\$@"
[ "\$(readlink /proc/$pid/ns/net)" = "$net" ] || { echo "the cluster in $dir is down" >&2; exit 1; }
exec nsenter --target $pid --net -- "\$@"
SCRIPT
    for client in "${CLIENTS[@]}"; do
        printf '#!/bin/sh\nexec %s /usr/bin/%s "$@"\n' "$dir/bin/in-cluster" "$client" >"$dir/bin/$client"
    done
    chmod +x "$dir"/bin/*
}

start_munge() {
    mungekey --create --keyfile "$dir/etc/munge.key"
    inside munged --key-file "$dir/etc/munge.key" --socket "$dir/run/munge.sock" \
        --pid-file "$dir/run/munged.pid" --log-file "$dir/log/munged.log" \
        --seed-file "$dir/state/munged.seed"
}

start_accounting() {
    local db=(--no-defaults --user=root --datadir="$dir/state/db"
        --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0)
    local sql=(mariadb --no-defaults --socket="$dir/run/db.sock" --execute)
    inside mariadb-install-db "${db[@]}" --skip-test-db --skip-name-resolve >"$dir/log/db.log" 2>&1
    inside setsid --fork mariadbd "${db[@]}" --bind-address=127.0.0.1 --skip-name-resolve \
        --socket="$dir/run/db.sock" --pid-file="$dir/run/db.pid" >>"$dir/log/db.log" 2>&1
    wait_for "the accounting database" inside "${sql[@]}" "SELECT 1"
    inside "${sql[@]}" "CREATE USER slurm@'127.0.0.1'; GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1'"

    # slurmdbd refuses a configuration that others can read.
    install -m 600 /dev/stdin "$dir/etc/slurmdbd.conf" <<CONF
AuthInfo=socket=$dir/run/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile=$dir/run/slurmdbd.pid
LogFile=$dir/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=slurm
CONF
    inside slurmdbd
    wait_for slurmdbd inside sacctmgr list cluster
    inside sacctmgr --immediate add cluster test >/dev/null
}

all_nodes_idle() {
    [[ $(inside sinfo --noheader --partition main --format '%t %D') == "idle $nodes" ]]
}

start_slurm() {
    local i
    inside slurmctld
    for ((i = 1; i <= nodes; i++)); do inside slurmd -N "n$i"; done
    wait_for "the nodes to register" all_nodes_idle
}

up() {
    ((EUID == 0)) || die "must run as root"
    local nodes=${CLUSTER_NODES:-2} cpus=${CLUSTER_CPUS:-16} gpus=${CLUSTER_GPUS:-2}
    local max_array_size=${CLUSTER_MAX_ARRAY_SIZE:-20}
    if is_up; then
        [[ -e $dir/run/ready && $(write_slurm_conf) == "$(<"$dir/etc/slurm.conf")" ]] && return
        die "already up with other settings; run down first"
    fi
    [[ -e $dir/.cluster || -z $(ls -A "$dir" 2>/dev/null) ]] || die "$dir is not empty and is not a cluster"
    install_packages

    umask 022
    rm -rf "${dir:?}"/{bin,etc,log,run,state,init.pid}
    mkdir -p "$dir"/{bin,etc,log,run,state}
    touch "$dir/.cluster"
    trap down EXIT
    write_config
    # Before the namespaces exist, so that the jobs see it too.
    mkdir -p "$dir/small-disk"
    mountpoint -q "$dir/small-disk" || mount -t tmpfs -o size=64m tmpfs "$dir/small-disk"
    start_namespaces
    write_clients
    start_munge
    if $accounting; then start_accounting; fi
    start_slurm
    touch "$dir/run/ready"
    trap - EXIT
}

# Every daemon and job step ends with the cluster's init process.
down() {
    if is_up; then
        local pid
        pid=$(<"$dir/init.pid")
        kill -KILL "$pid"
        wait_for "the cluster to stop" test ! -e "/proc/$pid"
    fi
    [[ -e $dir/.cluster ]] || return 0
    rm -f "$dir/init.pid"
    if mountpoint -q "$dir/small-disk"; then umount --lazy "$dir/small-disk"; fi
}

print_env() {
    is_up || die "no cluster is up in $dir"
    echo "export SLURM_CONF=$dir/etc/slurm.conf"
    echo "export PATH=$dir/bin:\"\$PATH\""
}

usage="usage: test-cluster.sh up [--accounting] [DIR] | env [DIR] | down [DIR]"
action=${1:-} accounting=false dir=${CLUSTER_DIR:-}
for argument in "${@:2}"; do
    case $argument in
        --accounting) accounting=true ;;
        -*) die "$usage" ;;
        *) dir=$argument ;;
    esac
done
[[ -n $dir ]] || die "$usage"
dir=$(realpath -m "$dir")
# The path goes unquoted into slurm.conf and into socket names.
[[ $dir =~ ^[A-Za-z0-9_./-]{2,80}$ ]] || die "DIR must be at most 80 letters, digits or _ . / -"
PATH=$SYSTEM_PATH

case $action in
    up) up ;;
    down) down ;;
    env) print_env ;;
    *) die "$usage" ;;
esac
