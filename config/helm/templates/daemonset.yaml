apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "namegate.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "namegate.labels" . | nindent 6 }}
  # The new pod starts beside the old one, and takes its sockets through the state directory.
  updateStrategy:
    rollingUpdate: { maxSurge: {{ toJson .Values.update.maxSurge }}, maxUnavailable: 0 }
  minReadySeconds: {{ .Values.update.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- include "namegate.labels" . | nindent 8 }}
      annotations:
        # Here, and not in the ConfigMap, so that an old pod never meets new settings that are wrong.
        namegate/settings: {{ include "namegate.settings" . | toJson }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      dnsPolicy: {{ .Values.dnsPolicy }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.localAddresses }}
      initContainers:
        - name: local-addresses
          image: {{ quote $.Values.localAddressesImage }}
          command:
            - sh
            - -ec
            - |
              {{- range . }}
              {{- if contains "/" . }}
              ip route replace local {{ . }} dev lo
              {{- else }}
              ip address replace {{ . }} dev lo
              {{- end }}
              {{- end }}
          securityContext:
            capabilities: { drop: [ALL], add: [NET_ADMIN] }
      {{- end }}
      containers:
        # It declares no ports, since the scheduler would then keep a second pod off the node.
        - name: namegate
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --takeover, --standby, --ready-file, /run/namegate/ready]
          env:
            - { name: NAMEGATE_CONFIG, value: /etc/namegate/namegate.json }
          # On the host's network, only root gets the capability to bind port 53.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: {{ toJson .Values.capabilities }} }
            seccompProfile: { type: RuntimeDefault }
          resources: {{ toJson .Values.resources }}
          # Not HTTP, which the old pod would answer.
          startupProbe:
            exec: { command: [test, -e, /run/namegate/ready] }
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, {{ include "namegate.probeTarget" . }} }
            timeoutSeconds: 3
          # Not /readyz: one tenant's fault must not pull every node.
          readinessProbe:
            httpGet: { path: /servingz, {{ include "namegate.probeTarget" . }} }
            periodSeconds: 2
            timeoutSeconds: 3
          volumeMounts:
            - { name: config, mountPath: /etc/namegate, readOnly: true }
            - { name: state, mountPath: /var/lib/namegate }
            - { name: run, mountPath: /run/namegate }
            {{- if .Values.nodeDirectory }}
            - { name: node, mountPath: /etc/namegate-node, readOnly: true }
            {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - downwardAPI:
                  items:
                    - path: namegate.json
                      fieldRef: { fieldPath: "metadata.annotations['namegate/settings']" }
              - configMap: { name: {{ .Release.Name | quote }} }
              {{- range .Values.secrets }}
              - secret: { name: {{ quote . }} }
              {{- end }}
        - name: state
          hostPath: { path: {{ quote .Values.stateDirectory }}, type: DirectoryOrCreate }
        - name: run
          emptyDir: {}
        {{- with .Values.nodeDirectory }}
        - name: node
          hostPath: { path: {{ quote . }}, type: Directory }
        {{- end }}
