"""Qwen, GLM, DeepSeek and Kimi write their reasoning between `<think>` and `</think>`."""

from gateway.request import THINK_TAGS

REASONING_TAGS = THINK_TAGS
