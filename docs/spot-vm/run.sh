#!/usr/bin/env bash
# usage: [CLOUD=aws|gcp|azure] run.sh ARGUMENT...
# Runs `mallam run ARGUMENT...`, again after each status 75, and has it save and exit when the machine is evicted.
set -u
metadata=${METADATA_URL:-http://169.254.169.254}

ask() { curl --silent --fail --noproxy '*' --max-time 2 "$@"; }

is_evicted() {
  case ${CLOUD:-} in
    aws)
      token=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/latest/api/token")
      ask -H "X-aws-ec2-metadata-token: $token" "$metadata/latest/meta-data/spot/instance-action" > /dev/null ;;
    gcp) ask -H 'Metadata-Flavor: Google' "$metadata/computeMetadata/v1/instance/preempted" | grep -q TRUE ;;
    azure) ask -H 'Metadata: true' "$metadata/metadata/scheduledevents?api-version=2020-07-01" | grep -q '"Preempt"' ;;
    *) false ;;
  esac
}

leaving=
trap 'leaving=yes' TERM INT

while true; do
  mallam run "$@" &
  run=$! told=
  while kill -0 $run 2> /dev/null; do
    if [ -z "$told" ] && { [ -n "$leaving" ] || is_evicted; }; then
      leaving=yes told=yes
      kill -TERM $run
    fi
    sleep 1
  done
  wait $run
  status=$?
  # SkyPilot takes a command that fails on a live machine for a failed job, and would not start another machine.
  [ -z "$leaving" ] || sleep "${LINGER_SECONDS:-0}"
  [ $status = 75 ] && [ -z "$leaving" ] || exit $status
  sleep "${PAUSE_SECONDS:-10}"
done
