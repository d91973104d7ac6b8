#!/bin/sh
# Runs kube-proxy without the lab's --manifests flag. It reads that folder through api.rs.
for flag; do
    shift
    case $flag in
    --manifests=*) ;;
    *) set -- "$@" "$flag" ;;
    esac
done
# Memory is cheaper than an emulated processor.
export GOGC=400
exec kube-proxy "$@"
