"""Running a piece of work on a worker: generating, forwarding or embedding, and trying again.

Work first takes its slot on a worker of the `workers` pool. Only then does it use the encode and prefill
pools, on engines that can be paired with that worker. So blocks never wait for a worker to have room, and
whatever goes wrong in those pools, the worker can do their part itself.
"""
