apiVersion: v2
name: triton-gateway
description: triton-gateway, with Triton running vLLM behind it
version: 0.2.0
appVersion: 0.2.0
