"""Plain Accelerate with a prepared loader: the same losses and weights on any number of processes.

accelerate launch --config_file accelerate_configs/multi_cpu.yaml examples/minimal_loop.py
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evenstep import gather_mean

ROWS, GLOBAL_BATCH, EPOCHS = 101, 16, 3


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :3].argmax(dim=1)


def make_loader(inputs: torch.Tensor, labels: torch.Tensor, epoch: int, processes: int) -> DataLoader:
    """Each global batch is filled up to a multiple of the processes with a row of weight 0, and dealt out."""
    dummy = len(inputs)
    weights = torch.cat([torch.ones(len(inputs)), torch.zeros(1)])
    rows = TensorDataset(torch.cat([inputs, inputs[:1]]), torch.cat([labels, labels[:1]]), weights)
    size = -(-GLOBAL_BATCH // processes) * processes
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
    batches = [batch.tolist() + [dummy] * (size - len(batch)) for batch in order.split(GLOBAL_BATCH)]
    return DataLoader(
        rows, batch_sampler=[batch[p::processes] for batch in batches for p in range(processes)]
    )


def train(accelerator: Accelerator) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))

    for epoch in range(EPOCHS):
        loader = accelerator.prepare(make_loader(*make_data(), epoch, accelerator.num_processes))
        for inputs, labels, weights in loader:
            losses = nn.functional.cross_entropy(model(inputs), labels, reduction="none")
            # Sum, then divide once by the mean count, since DDP averages the processes' gradients.
            accelerator.backward((losses * weights).sum() / gather_mean(accelerator, weights.sum()))
            optimizer.step()
            optimizer.zero_grad()
            loss = gather_mean(accelerator, losses, weights)  # a 0-d tensor on one process or on many
            accelerator.print(f"epoch {epoch} loss {loss:.6f}")


def main() -> None:
    # Without cpu=True, CPU processes don't join: each trains a copy of its own.
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        dataloader_config=DataLoaderConfiguration(even_batches=False),
    )
    train(accelerator)
    # Let go of the DDP wrapper first. If it outlives the process group, gloo can deadlock at the exit.
    accelerator.free_memory()
    accelerator.end_training()


if __name__ == "__main__":
    main()
