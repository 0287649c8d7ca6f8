"""Exported C: the same schedules as plain C11 that needs only libm."""
