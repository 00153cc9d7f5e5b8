"""Compare how two modules train, without relying on normopt's verifier."""

import torch
import torch.nn.functional as F

from normopt.graph.modules import duplicate


def assert_trains_alike(original, candidate, x, dtype=torch.float64, rtol=1e-9):
    """Outputs, gradients and checkpoints after each of two SGD steps."""
    results = []
    for model in (original, candidate):
        model, seen = duplicate(model).to(dtype).train(), {}
        model.load_state_dict(original.state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(2):
            torch.manual_seed(step)
            y = model(inputs := x.to(dtype, copy=True).requires_grad_())
            optimizer.zero_grad()
            (y * torch.randn(y.shape, dtype=dtype)).sum().backward()
            optimizer.step()
            found = {"y": y, "x": inputs.grad, **{f"{name}.grad": p.grad for name, p in model.named_parameters()}}
            seen |= {(step, name): tensor.detach().clone() for name, tensor in (found | model.state_dict()).items()}
        results.append(seen)
    assert list(results[0]) == list(results[1])
    for key, expected in results[0].items():
        slack = rtol * max(float(expected.abs().max()), 1.0)
        torch.testing.assert_close(results[1][key], expected, rtol=0, atol=slack, msg=lambda m, k=key: f"{k}: {m}")


def sgd_step(model, x, labels, device="cpu"):
    """A function that takes one step on this batch, and returns the loss."""
    model, x, labels = model.to(device).train(), x.to(device), labels.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        if device == "xla":  # only in the XLA child
            import torch_xla

            torch_xla.sync()
        return loss.item()

    return step


def loss_curve(model, x, labels, device="cpu"):
    step = sgd_step(duplicate(model), x, labels, device)
    return [step() for _ in range(20)]
