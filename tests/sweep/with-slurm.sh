#!/usr/bin/env bash
# Runs a command with a temporary one-node Slurm cluster on 127.0.0.1. Needs root, and
# Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail
for program in slurmctld slurmd sbatch munged mungekey; do
  command -v $program >/dev/null || {
    echo "No $program: apt-get install slurmctld slurmd slurm-client munge" >&2
    exit 2
  }
done

directory=$(mktemp -d)
chmod 755 "$directory"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$directory"' EXIT
export SLURM_CONF=$directory/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=wudabench
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$directory/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
mkdir "$directory/state" "$directory/spool"
mungekey --keyfile "$directory/munge.key"
munged --foreground --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" \
  --pid-file "$directory/munge.pid" --seed-file "$directory/munge.seed" 2>"$directory/log" &
sleep 1
slurmctld -D 2>>"$directory/log" &
slurmd -D 2>>"$directory/log" &
for _ in $(seq 30); do
  if [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; then
    "$@"
    exit
  fi
  sleep 1
done
cat "$directory/log" >&2
exit 1
