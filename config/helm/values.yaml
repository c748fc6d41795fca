# docs/kubernetes.md explains this chart. Give it either `rules` or `settings.fleet`.

image:
  repository: namegate
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# namegate.toml, as YAML. The chart sets `state_dir`, `rules` and `watch`. A change rolls the pods.
settings:
  # Each tenant's address. A wildcard works too, unless something on the node has port 53, as systemd-resolved does.
  listen:
    - address: 169.254.53.1:53
  # The probes use it too. Tenants can reach any address of the node but a loopback one.
  metrics:
    address: 127.0.0.1:9153
  limits:
    policy_memory_mb: 1024
  # fleet:
  #   servers: [nats://10.0.0.5:4222]
  #   name: edge
  #   trust: [publisher.key.pub]

# A rule set in TOML, with a `version`: --set-file rules=rules.toml
rules: ""
# Text files that the settings or the rules name. With `rules`, they may have 1 MiB in all.
files: {}
# Secrets whose keys become files beside those.
secrets: []
# A directory of each node, for files that differ by node, such as its NATS credentials. Pods see it as /etc/namegate-node.
nodeDirectory: ""
stateDirectory: /var/lib/namegate

# Made local to each node: a prefix by an AnyIP route, and an address by adding it to lo. A listener on one IPv6 address
# needs the second kind.
localAddresses: [169.254.53.0/24]
localAddressesImage: busybox:1.37

update:
  # How many nodes change at once.
  maxSurge: 10%
  # How long a new pod must serve before the old one, which stands by meanwhile, is deleted.
  minReadySeconds: 10

resources:
  requests: { cpu: 100m, memory: 128Mi }
  # Three policy compilers at 2Gi each, the policies' 1Gi, and 1Gi for the rest.
  limits: { memory: 8Gi }
# For pools with a `mark`, add NET_RAW (before Linux 5.17, NET_ADMIN).
capabilities: [NET_BIND_SERVICE]
# The names of backends and brokers must resolve without this proxy. For those of Services, use ClusterFirstWithHostNet.
dnsPolicy: Default
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector: {}
podAnnotations: {}
