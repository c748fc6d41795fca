apiVersion: v2
name: namegate
description: A multi-tenant DNS edge proxy on every node
type: application
version: 0.1.0
appVersion: 0.1.0
# DaemonSets can surge from this version on.
kubeVersion: ">=1.25.0-0"
