"""One build. Its work is done in child processes, so that a crash fails that build alone.

`prepare` fetches the source and looks for an equal build, and needs no torch. If there is none, `pipeline` builds.
"""
