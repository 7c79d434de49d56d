apiVersion: v2
name: weir
description: A rate-limit service, for a NATS and a Redis that you already run
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
