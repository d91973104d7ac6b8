{{- if .Values.apiServers }}
{{- $kubeconfig := dict "clientConnection" (dict "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf") }}
{{- $kind := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ebpf-proxy.metadata" . | nindent 2 }}
data:
  config.conf: |
    {{- mergeOverwrite $kubeconfig .Values.config $kind | toYaml | nindent 4 }}
  kubeconfig.conf: |
    apiVersion: v1
    kind: Config
    current-context: default
    contexts:
      - name: default
        context: {cluster: default, user: default}
    clusters:
      - name: default
        cluster:
          server: {{ first .Values.apiServers | quote }}
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: default
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
{{- end }}
