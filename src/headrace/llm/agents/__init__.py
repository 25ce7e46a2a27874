"""Agents: the user's own programs, which run an episode by calling the model over HTTP.

They run in sandbox processes, so nothing here imports torch or transformers.
"""
