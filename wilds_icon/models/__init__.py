"""Backbones, the `Network` that trains on one, and the `Model` that is saved.

`loading` turns a name, a module or a saved description into a backbone. Start reading there.
"""
