# A proxy whose rules a sidecar pushes over the admin socket. Yours would get them from your control plane.
apiVersion: v1
kind: ConfigMap
metadata:
  name: namegate-pushed
data:
  namegate.toml: |
    state_dir = "/var/lib/namegate/state"
    listen = [{ address = "0.0.0.0:5353" }]
    metrics = { address = "0.0.0.0:9153" }
    shutdown = { delay_ms = 5000 }
  rules.toml: |
    version = 1

    [pools.private]
    backends = ["127.0.0.1:5301"]

    [tenants.acme]
    addresses = ["127.0.1.1"]
    routes = { internal = "private" }

    [end]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: namegate-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: v1
kind: Pod
metadata:
  name: namegate
spec:
  automountServiceAccountToken: false
  # Both containers are one user, since the admin socket is its owner's alone.
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: namegate
      image: namegate:0.1.0
      securityContext: &confined
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      startupProbe:
        httpGet: { path: /healthz, port: 9153 }
        periodSeconds: 1
        failureThreshold: 300
      livenessProbe:
        httpGet: { path: /healthz, port: 9153 }
        timeoutSeconds: 3
      readinessProbe:
        httpGet: { path: /servingz, port: 9153 }
        periodSeconds: 2
      volumeMounts: &mounts
        - { name: config, mountPath: /etc/namegate, readOnly: true }
        - { name: state, mountPath: /var/lib/namegate }
    - name: sidecar
      image: namegate-sidecar:0.1.0
      args: [/etc/namegate/rules.toml, /var/lib/namegate/state/admin.sock, "10"]
      securityContext: *confined
      volumeMounts: *mounts
  volumes:
    - name: config
      configMap: { name: namegate-pushed }
    - name: state
      persistentVolumeClaim: { claimName: namegate-state }
