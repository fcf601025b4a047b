"""Events of jobs that never ran."""

from ibsync.monitor.events import make_event


def start(iteration=0, name="Tiny", **fields):
    sizes = {"max_iter": 1000, "batch_size": 64, "ranks": 2, "solvers": 2}
    usual = {"version": 1, "mode": "async", **sizes}
    return make_event("start", iteration=iteration, name=name, **usual | fields)


def outputs(**values):
    return [{"name": name, "value": value, "loss_weight": 0} for name, value in values.items()]


def train(iteration, loss, **fields):
    return make_event("train", iteration=iteration, loss=loss, rate=0.01, outputs=[], **fields)


def tested(iteration, **values):
    return make_event("test", iteration=iteration, net=0, outputs=outputs(**values))


def rank(number, **fields):
    usual = {"solvers": 1, "images_per_s": 1000.0, "staleness": 1.5, "waiting": 0.0}
    usual |= {"merge_rate": 0.5, "effective_solvers": 2.0}
    traffic = {"sent_bytes_per_s": 25e6, "received_bytes_per_s": 12e6, "packet_loss": 0.0}
    fields = {"host": f"10.0.0.{number}", "slowest_peer": None, **usual, **traffic, **fields}
    return make_event("rank", rank=number, **fields)


def progress(iteration):
    return make_event("progress", iteration=iteration)
