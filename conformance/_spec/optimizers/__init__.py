"""Optimizers, clipping and schedules: their equations, tolerances and causes."""
