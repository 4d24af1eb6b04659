"""Kinds of task, one module each, behind `wilds_icon.method.task.Task`."""
