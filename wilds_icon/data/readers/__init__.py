"""Readers of users' tables, images, folders and objects in memory."""
