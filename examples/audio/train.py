"""Learns an overdrive from its input and its output, and writes the model as net.h."""

import wave

import numpy as np
import torch
from torch import Tensor, nn

import rondel

RATE = 44_100


class Effect(nn.Module):
    def __init__(self, units: int = 16) -> None:
        super().__init__()
        self.rnn, self.out = rondel.GRU(1, units), nn.Linear(units, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.rnn(4 * x)[0])


def plucks(count: int) -> Tensor:
    """Fading notes of a fifth of a second, as [time, count, 1]."""
    time, harmonics = torch.arange(RATE // 5).view(-1, 1, 1) / RATE, torch.arange(1, 9)
    pitch, level = 80 * 8 ** torch.rand(count, 1), torch.rand(count, 1)
    partials = torch.sin(2 * torch.pi * pitch * harmonics * time) * torch.rand(count, 8) / harmonics
    return 0.5 * level * partials.sum(-1, keepdim=True) * torch.exp(-15 * time)


def overdrive(dry: Tensor) -> Tensor:
    """The device to imitate: an uneven clipper, whose bias follows the signal, and a low pass."""
    bias, tone, wet = torch.zeros_like(dry[0]), torch.zeros_like(dry[0]), []
    for sample in dry:
        clipped = torch.tanh(12 * sample - bias)
        bias = torch.lerp(bias, clipped.relu(), 0.02)
        tone = torch.lerp(tone, clipped, 0.3)
        wet.append(0.6 * tone)
    return torch.stack(wet)


def write_wav(path: str, sound: Tensor) -> None:
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.asarray(32767 * sound.flatten().clamp(-1, 1), "<i2").tobytes())


def main() -> None:
    torch.manual_seed(0)
    dry = plucks(256)
    wet, model, steps = overdrive(dry), Effect(), 2000
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        window = torch.randint(len(dry) - 600, [16]) + torch.arange(600)[:, None]
        notes = torch.randint(256, [16])
        errors = model(dry[window, notes]) - wet[window, notes]
        optimizer.zero_grad()
        errors[200:].square().mean().backward()  # once the state has settled
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()

    tune = plucks(10).transpose(0, 1).reshape(-1, 1, 1)
    truth = overdrive(tune)
    error = (model(tune) - truth).square().sum() / truth.square().sum()
    print(f"On new notes the error has {error.item():.2%} of the signal's energy.")
    write_wav("dry.wav", tune)
    write_wav("wet.wav", truth)
    rondel.to_c(model, "net.h", example=tune[:100])


if __name__ == "__main__":
    main()
