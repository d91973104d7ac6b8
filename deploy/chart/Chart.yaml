apiVersion: v2
name: ebpf-proxy
description: A kube-proxy replacement on eBPF
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [ebpf, kube-proxy, networking]
