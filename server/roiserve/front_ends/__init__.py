"""A server of several processes: front ends that own the protocols, and one scheduler.

`supervisor`, `handle` and `metrics` run in the scheduler's process. `process` and
`remote_scheduler` run in a front end.
"""
