"""One membership for the several processes of a host, each of which runs a job of its own.

Only the first process has a port and a vote. The others get its views, and reach the processes of
their own index on other hosts through it. So no two shares can disagree about who is in the job.
"""
