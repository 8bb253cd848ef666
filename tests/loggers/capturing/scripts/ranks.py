"""A trainer class under a launcher."""

import torch
import torch.distributed as dist


class Trainer:
    def __init__(self):
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1 * (dist.get_rank() + 1))

    def run(self):
        for _ in range(3):
            self.model.zero_grad()
            self.model(torch.ones(2)).sum().backward()
            self.optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Trainer().run()
    dist.destroy_process_group()
