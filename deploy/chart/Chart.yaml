apiVersion: v2
name: ebpf-proxy
description: A kube-proxy replacement on eBPF
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [ebpf, kube-proxy, networking]
