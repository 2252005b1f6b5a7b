"""Interpreters that import a program's libraries before they are told to become a rank.

A rank that starts cold records its imports (`plan`). A fork server, or else each standby, repeats
them (`importing`). `fork_server` forks the standbys, and `preload` has one wait for its launch and
makes sure that it then runs as a cold start would have.
"""
