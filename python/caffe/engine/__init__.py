"""Nets and what they run on: descriptions, weights, devices, NVRTC and plug-ins."""
