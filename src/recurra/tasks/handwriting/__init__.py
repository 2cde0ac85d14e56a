"""The task `handwriting`, its scores and its pictures."""
