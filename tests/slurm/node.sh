#!/usr/bin/env bash
# A SLURM cluster of one node, from Debian's packages. Nothing is installed: the programs, the
# settings and the logs stay in FOLDER, and the daemons listen on free ports of their own.
#
#   node.sh FOLDER start        then `. FOLDER/env` puts sbatch and srun on the path
#   node.sh FOLDER stop
#   node.sh FOLDER run COMMAND  start, run COMMAND, and stop however it ends
set -euo pipefail

mkdir -p "$1"
home=$(realpath "$1")
root=$home/root state=$home/state

unpack() {
    [ -e "$root/.unpacked" ] && return
    mkdir -p "$home/packages"
    # apt names whatever else this machine lacks.
    local wanted=(munge slurm-client slurmctld slurmd slurm-wlm-basic-plugins) lacking
    lacking=$(apt-get install --simulate --no-install-recommends "${wanted[@]}" |
        awk '$1 == "Inst" { print $2 }')
    (cd "$home/packages" && apt-get download -qq $(printf '%s\n' "${wanted[@]}" $lacking | sort -u))
    for package in "$home"/packages/*.deb; do dpkg-deb --extract "$package" "$root"; done
    for name in slurmctld slurmd slurmstepd; do
        [ -e "$root/usr/sbin/$name" ] || ln -s "$name-wlm" "$root/usr/sbin/$name"
    done
    touch "$root/.unpacked"
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

configure() {
    local plugins host
    plugins=$(echo "$root"/usr/lib/*/slurm-wlm) host=$(hostname -s)
    cat > "$home/env" <<END
export PATH="$root/usr/bin:$root/usr/sbin:\$PATH" SLURM_CONF="$state/slurm.conf"
export LD_LIBRARY_PATH="$plugins:${plugins%/*}\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
export TRAINRIG_TEST_NODE="$home"
END
    cat > "$state/slurm.conf" <<END
ClusterName=trainrig
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$state/munge.socket,cred_expire=20
PluginDir=$plugins
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
ReturnToService=2
# The node claims four cores, however many the machine has.
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=plain Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
}

start() {
    stop
    unpack
    rm -rf "$state"
    mkdir -p "$state/controller" "$state/spool"
    configure
    . "$home/env"
    mungekey --create --keyfile="$state/munge.key"
    # Without --force, munged objects to a folder whose parents others can write.
    munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
        --pid-file="$state/munged.pid" --log-file="$state/munged.log" --seed-file="$state/seed"
    slurmctld
    slurmd -d "$root/usr/sbin/slurmstepd"
    for _ in $(seq 60); do
        [ "$(sinfo --noheader --partition=plain --format=%T)" = idle ] && return
        sleep 1
    done
    tail "$state"/*.log >&2
    return 1
}

is_ours() {
    [[ $(readlink "/proc/$1/exe") == "$root"/* ]]
}

stop() {
    local pid
    if is_ours "$(cat "$state/slurmctld.pid" 2> /dev/null)"; then
        . "$home/env"
        scancel --user="$(id -un)" || true
        for _ in $(seq 70); do [ -z "$(squeue --noheader)" ] && break || sleep 1; done
    fi
    for name in slurmd slurmctld munged; do
        pid=$(cat "$state/$name.pid" 2> /dev/null) && is_ours "$pid" && kill "$pid" || continue
        for _ in $(seq 100); do is_ours "$pid" && sleep 0.1 || break; done
    done
}

case $2 in
    start) start || { stop; exit 1; } ;;
    stop) stop ;;
    run) trap stop EXIT; start; "${@:3}" ;;
    *) echo "usage: node.sh FOLDER start|stop|run COMMAND" >&2; exit 2 ;;
esac
