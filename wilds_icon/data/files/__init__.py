"""Reads people's own files: folders of images, lists of images, and tables of text."""
