"""Devices, the mesh, and how arrays are split over it."""
