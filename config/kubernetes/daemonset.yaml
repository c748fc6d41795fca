# A proxy on every node, following one ConfigMap. Each node keeps its own retained rules.
apiVersion: v1
kind: ConfigMap
metadata:
  name: namegate
data:
  namegate.toml: |
    state_dir = "/var/lib/namegate"
    rules = "rules.toml"
    watch = true
    listen = [{ address = "0.0.0.0:53" }]
    metrics = { address = "0.0.0.0:9153" }
  rules.toml: |
    [pools.private]
    backends = ["127.0.0.1:5301"]

    [tenants.acme]
    addresses = ["169.254.53.1"]
    clients = ["10.1.0.0/16"]
    routes = { internal = "private" }

    [end]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: namegate
spec:
  selector:
    matchLabels: { app: namegate }
  template:
    metadata:
      labels: { app: namegate }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9153" }
    spec:
      hostNetwork: true
      # Backends' names must resolve without this proxy.
      dnsPolicy: Default
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      tolerations:
        - operator: Exists
      initContainers:
        # Makes every tenant's address local to the node.
        - name: any-ip
          image: busybox:1.37
          command: [ip, route, replace, local, 169.254.53.0/24, dev, lo]
          securityContext:
            capabilities: { drop: [ALL], add: [NET_ADMIN] }
      containers:
        - name: namegate
          image: namegate:0.1.0
          ports:
            - { name: metrics, containerPort: 9153 }
          # On the host's network, only root gets the capability to bind port 53. It has no other.
          # For pools with a `mark`, add NET_RAW (before Linux 5.17, NET_ADMIN).
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [NET_BIND_SERVICE] }
            seccompProfile: { type: RuntimeDefault }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 3
          # Not /readyz: one tenant's fault must not pull every node.
          readinessProbe:
            httpGet: { path: /servingz, port: metrics }
            periodSeconds: 2
          volumeMounts:
            # The whole ConfigMap, since a subPath mount is never updated.
            - { name: config, mountPath: /etc/namegate, readOnly: true }
            - { name: state, mountPath: /var/lib/namegate }
      volumes:
        - name: config
          configMap: { name: namegate }
        - name: state
          hostPath: { path: /var/lib/namegate, type: DirectoryOrCreate }
