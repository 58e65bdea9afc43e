"""Behaviour cloning in eager PyTorch, indexing tensors directly since a DataLoader is slower."""

import itertools
import time

import torch

from . import examples
from .job import Job, Timing, serve
from .processes import cores

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def network_for(job: Job) -> torch.nn.Module:
    layers = []
    for sizes in itertools.pairwise([examples.FEATURES, *job.network["hidden"], examples.ACTIONS]):
        layers += [torch.nn.Linear(*sizes), ACTIVATIONS[job.network["activation"]]()]
    return torch.nn.Sequential(*layers[:-1])


def run(job: Job) -> Timing:
    torch.set_num_threads(job.options.get("threads", cores()))
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    rows, test, epochs = examples.for_job(job)
    obs, action = torch.as_tensor(rows.obs), torch.as_tensor(rows.action).long()
    size = job.settings["batch_size"]
    batches, seconds, scores = len(action) // size, 0.0, []
    for seed in range(job.seed, job.seed + job.seeds):
        torch.manual_seed(seed)
        network, rate = network_for(job), job.settings["learning_rate"]
        optimiser = torch.optim.Adam(network.parameters(), rate, eps=1e-5, fused=True)
        began = time.perf_counter()
        for _ in range(epochs):
            for batch in torch.randperm(len(action))[: batches * size].view(batches, size):
                optimiser.zero_grad()
                loss = torch.nn.functional.cross_entropy(network(obs[batch]), action[batch])
                loss.backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), job.settings["max_grad_norm"])
                optimiser.step()
        loss.item()  # waits for an accelerator
        seconds += time.perf_counter() - began
        chosen = network(torch.as_tensor(test.obs)).argmax(dim=1).cpu().numpy()
        scores.append(float((chosen == test.action).mean()))
    return Timing(batches * size * epochs * job.seeds, seconds, None, scores)


if __name__ == "__main__":
    serve(run)
