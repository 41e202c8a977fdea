"""Mirrors metrics.jsonl to MLflow or Weights & Biases.

Each tracker gets a process of its own (`__main__`), which `sidecars` starts. In the training process, a
client would hold the GIL, wait on the network, and draw from the global generators for its retries.
"""
