"""Four ranks fit a line together on the CPU. With --hang-rank one of them pauses, and the alert names it and its line.

    pip install torch ./client
    torchrun --standalone --nproc-per-node 4 examples/train_distributed.py --hang-rank 2

Stop it from the run's page, and every rank leaves at the same step.
"""

import argparse
import time

import torch
import torch.distributed as dist

import trainbeat

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--hang-rank", type=int)
parser.add_argument("--hang-seconds", type=float, default=60)
parser.add_argument("--stall-after", default="20s")
args = parser.parse_args()


def load_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    time.sleep(args.hang_seconds if step == 20 and dist.get_rank() == args.hang_rank else 0.05)
    x = torch.randn(64, 4)
    return x, x @ torch.arange(4.0)


dist.init_process_group("gloo")
weights = torch.zeros(4, requires_grad=True)
with trainbeat.init(rules={"stall": {"after": args.stall_after}}) as run:
    for step in range(100_000):
        with run.stage("data"):
            x, y = load_batch(step)
        with run.stage("fwd"):
            loss = (x @ weights - y).square().mean()
        with run.stage("bwd"):
            [gradient] = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient)
        weights.data -= 0.002 * gradient / dist.get_world_size()
        run.log({"loss": loss}, step=step)
        if run.should_stop():
            print(f"rank {dist.get_rank()} leaves at step {step}\n", end="")
            break
dist.destroy_process_group()
