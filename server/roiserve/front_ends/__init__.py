"""A server of several processes: front ends that own the protocols, and one scheduler.

`supervisor` and `handle` run in the scheduler's process, and `process` and `remote` in a front end.
"""
