# A proxy on every node, following one ConfigMap. Each node keeps its own retained rules.
# docs/kubernetes.md explains it, and the Helm chart that has more choices.
apiVersion: v1
kind: ConfigMap
metadata:
  name: namegate
data:
  namegate.toml: |
    state_dir = "/var/lib/namegate"
    rules = "rules.toml"
    watch = true
    # Each tenant's address. A wildcard cannot start beside systemd-resolved, which has port 53 of 127.0.0.53.
    listen = [{ address = "169.254.53.1:53" }]
    # Tenants can reach any address of the node but a loopback one.
    metrics = { address = "127.0.0.1:9153" }
    limits = { policy_memory_mb = 1024 }
  rules.toml: |
    # Raise it at each change, and to go back: only a higher version lifts the gates of a bad change.
    version = 1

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
  # The new pod starts beside the old one, and takes its sockets through the state directory.
  updateStrategy:
    rollingUpdate: { maxSurge: 10%, maxUnavailable: 0 }
  minReadySeconds: 10
  template:
    metadata:
      labels: { app: namegate }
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
        # It declares no ports, since the scheduler would then keep a second pod off the node.
        - name: namegate
          image: namegate:0.1.0
          args: [run, --takeover, --standby, --ready-file, /run/namegate/ready]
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
            # Three policy compilers at 2Gi each, the policies' 1Gi, and 1Gi for the rest.
            limits: { memory: 8Gi }
          # Not HTTP, which the old pod would answer.
          startupProbe:
            exec: { command: [test, -e, /run/namegate/ready] }
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, host: 127.0.0.1, port: 9153 }
            timeoutSeconds: 3
          # Not /readyz: one tenant's fault must not pull every node.
          readinessProbe:
            httpGet: { path: /servingz, host: 127.0.0.1, port: 9153 }
            periodSeconds: 2
            timeoutSeconds: 3
          volumeMounts:
            # The whole ConfigMap, since a subPath mount is never updated.
            - { name: config, mountPath: /etc/namegate, readOnly: true }
            - { name: state, mountPath: /var/lib/namegate }
            - { name: run, mountPath: /run/namegate }
      volumes:
        - name: config
          configMap: { name: namegate }
        - name: state
          hostPath: { path: /var/lib/namegate, type: DirectoryOrCreate }
        - name: run
          emptyDir: {}
