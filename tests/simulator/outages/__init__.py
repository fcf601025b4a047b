"""The control plane alone, through outages and restarts: the real membership logic and the real
rules of the rendezvous, on machines that come and go. With no datagrams, a run takes milliseconds.
"""
