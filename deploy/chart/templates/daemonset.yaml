apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "ebpf-proxy.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "ebpf-proxy.labels" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # An agent locks its pin folder, so the old one must exit first.
      # The kernel keeps serving in between.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "ebpf-proxy.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if or .Values.apiServers .Values.podAnnotations }}
      annotations:
        {{- if .Values.apiServers }}
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
    spec:
      serviceAccountName: ebpf-proxy
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The CNI and cluster DNS both wait for Services, so the agent uses neither.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $field := list "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: ebpf-proxy
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
            {{- /* YAML reads a bare `off` as false. */}}
            - --socket-lb={{ .Values.socketLB | default "off" }}
            {{- /* The value is missing after `helm upgrade --reuse-values` from a chart without it. */}}
            - --tc-lb={{ has (toString .Values.tcLB) (list "off" "false") | ternary "off" "on" }}
            {{- with .Values.apiServers }}
            - {{ printf "--master=%s" (join "," .) | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: health
              containerPort: {{ .Values.ports.health }}
            - name: metrics
              containerPort: {{ .Values.ports.metrics }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /livez
              port: health
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
              readOnly: true
            # If the node has no bpffs, the agent mounts one, and it must outlive the pod.
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
            # The node's whole tree: a container may otherwise see only its own part.
            - name: cgroups
              mountPath: /sys/fs/cgroup
      volumes:
        - name: config
          configMap:
            name: {{ include "ebpf-proxy.configMapName" . | quote }}
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
