# Every role reloads this file when it changes. See docs/policy.md.
version: 1
extends: platform
