"""Scores, the choice of an epoch, and the verdict: functions of arrays, which train nothing."""
