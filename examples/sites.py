"""Several machines at each of several sites, which cross the slow link between them only once.

DDP joins a site's processes into one solver. Only the first of them is a rank of the job, and after
each step it gives the others the weights, with what the other sites have learnt. On each machine:

    torchrun --nnodes 2 --node-rank N --master-addr FIRST sites.py --site S GATEWAY GATEWAY...

FIRST is the site's first machine. The gateways are those of all the sites, in the same order.
"""

import argparse
import contextlib
import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

from ibsync import IBSync

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("gateways", nargs="+", metavar="HOST:PORT")
parser.add_argument("--site", type=int, required=True, help="this site's number, from 0")
parser.add_argument("--steps", type=int, default=300)
arguments = parser.parse_args()
logging.basicConfig(level=logging.INFO)
dist.init_process_group("gloo")

torch.manual_seed(0)
teacher, net = nn.Linear(64, 16).requires_grad_(False), nn.Linear(64, 16)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.5)
torch.manual_seed(1 + arguments.site * dist.get_world_size() + dist.get_rank())  # Its own data.


@torch.no_grad()
def share_weights() -> None:
    dist.broadcast(weights := parameters_to_vector(net.parameters()), 0)
    if dist.get_rank() == 0:
        return  # A write would count as a load.
    sizes = [each.numel() for each in net.parameters()]
    for parameter, part in zip(net.parameters(), weights.split(sizes), strict=True):
        parameter.copy_(part.view_as(parameter))


is_gateway = dist.get_rank() == 0
# The bare net, and not the wrapped model.
with IBSync(net, optimizer, peers=arguments.gateways) if is_gateway else contextlib.nullcontext():
    for _ in range(arguments.steps):
        share_weights()
        inputs = torch.randn(32, 64)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), teacher(inputs)).backward()
        optimizer.step()
share_weights()

error = (net.weight - teacher.weight).abs().max().item()
print(f"The largest error is {error:.6f}, and the weights add up to {net.weight.sum().item()!r}.")
dist.destroy_process_group()
