"""Train a PyTorch network through a NumPy simulator: it learns the launch that hits a target, against air and wind."""

import numpy as np
import torch

import gradfuse as gf


def landing(velocity, wind):
    """Where a ball comes down. Plain NumPy, with a loop that ends when it does."""
    position, step = np.array([0.0, 1.0]), 0.02
    while position[1] + step * velocity[1] > 0:
        position = position + step * velocity
        relative = velocity - np.array([wind, 0.0])
        velocity = velocity - step * (0.02 * np.linalg.norm(relative) * relative + np.array([0.0, 9.81]))
    return position[0] - position[1] / velocity[1] * velocity[0]


def landings(velocities, winds):
    return np.array([landing(velocities[i], winds[i]) for i in range(len(winds))])


def main(steps=300, backend="native"):
    torch.manual_seed(0)
    simulate = gf.to_torch(landings, backend=backend)
    net = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)).double()
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        task = 2 * torch.rand(32, 2, dtype=torch.float64) - 1
        target, wind = 12 + 8 * task[:, 0], 5 * task[:, 1]
        loss = torch.mean((simulate(8 + 3 * net(task), wind) - target) ** 2)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:3}  misses by {loss.sqrt():.2f} m")
    return loss.sqrt().item()


if __name__ == "__main__":
    main()
