"""The teacher of on-policy distillation: its scores, and the checks that it fits the policy."""
