"""The theory of "Decoupled Weight Decay Regularization", checked with dwindle's optimizers.

    python examples/propositions.py

α is the rate and λ the decay. Each check trains twice on a random problem, in float64, and returns the gap
between the two runs as a part of all that the decay changed: 0 means the same steps.
"""

import torch

import dwindle

SIZE, STEPS = 5, 20


class Problem:
    """A logistic regression whose features differ widely in scale."""

    def __init__(self, seed):
        self.random = torch.Generator().manual_seed(seed)
        self.features = self.normal(30, SIZE) * torch.logspace(-1, 0.5, SIZE)
        self.labels = self.normal(30).sign()
        self.start = self.normal(SIZE).sign() * (1 + self.normal(SIZE).abs())
        self.scales = (torch.logspace(0, 1, SIZE) * (1 + 0.1 * self.normal(SIZE).abs())).tolist()

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random, dtype=torch.float64)

    def loss(self, theta, step):
        return torch.nn.functional.softplus(-self.labels * (self.features @ theta)).mean()


def train(start, loss, make, rates, penalty=0.0, steps=STEPS, **decay):
    """The weights after each step on loss + Σ penaltyᵢ·θᵢ². Each weight has its own rate."""
    weights = [w.clone().requires_grad_() for w in start]
    optimizer = make([{"params": [w], "lr": lr} for w, lr in zip(weights, rates, strict=True)], **decay)
    path = []
    for step in range(steps):
        optimizer.zero_grad()
        theta = torch.stack(weights)
        (loss(theta, step) + (penalty * theta**2).sum()).backward()
        optimizer.step()
        path.append(torch.stack(weights).detach())
    return torch.stack(path)


def gap(decayed, other, undecayed):
    return float((decayed - other).norm() / (decayed - undecayed).norm())


def decay_against_penalty(problem, rates, decay, penalty):
    run = (problem.start, problem.loss, dwindle.SGD, rates)
    return gap(train(*run, decay=decay), train(*run, penalty=penalty), train(*run))


def proposition_1(problem, alpha, decay):
    """Under plain SGD, decay is the penalty (λ/2α)·‖θ‖²."""
    return decay_against_penalty(problem, [alpha] * SIZE, decay, decay / (2 * alpha))


def proposition_2(problem, alpha, decay, scales):
    """Under the preconditioner diag(s)⁻¹, the gap that the best of all L2 coefficients leaves in one step."""
    run = (problem.start, problem.loss, dwindle.SGD, [alpha / s for s in scales])
    decayed, undecayed = train(*run, steps=1, decay=decay), train(*run, steps=1)
    # One step is linear in the coefficient, so least squares finds the best.
    slope = train(*run, steps=1, l2=1.0) - undecayed
    best = float(((decayed - undecayed) * slope).sum() / (slope * slope).sum())
    return gap(decayed, train(*run, steps=1, l2=best), undecayed)


def proposition_2_for_adam(problem, alpha, decay):
    """The smallest gap between AdamW and Adam with L2, over six decades of coefficients."""
    run = (problem.start, problem.loss, dwindle.AdamW, [alpha] * SIZE)
    decayed, undecayed = train(*run, decay=decay), train(*run, decay=0.0)
    return min(gap(decayed, train(*run, l2=c), undecayed) for c in torch.logspace(-4, 2, 19).tolist())


def proposition_3(problem, alpha, decay, as_printed=False):
    """Under a fixed diag(s)⁻¹, decay is the penalty (λ/2α)·Σ sᵢθᵢ². The statement prints one more 1/α."""
    constant = decay / (2 * alpha) / (alpha if as_printed else 1)
    penalty = constant * torch.tensor(problem.scales, dtype=torch.float64)
    return decay_against_penalty(problem, [alpha / s for s in problem.scales], decay, penalty)


def bayesian_filter(problem, decay, drift=0.3):
    """The gaps between a Kalman filter's means and SGD with decay, and with the L2 term of that mean size.

    The best weights drift as θ ← (1 − λ)·θ + noise, and each is observed with a noise of its own.
    """
    noise = torch.tensor(problem.scales, dtype=torch.float64) ** 2
    seen = problem.normal(STEPS, SIZE)

    def filtered(mean, variance, observations):
        for y in observations:
            gain = variance / (variance + noise)  # Update: an uncertain weight moves further.
            mean, variance = mean + gain * (y - mean), (1 - gain) * variance
            mean, variance = (1 - decay) * mean, (1 - decay) ** 2 * variance + drift  # Predict: all shrink alike.
            yield mean, variance

    *_, (_, variance) = filtered(problem.start, noise, [0.0] * 400)  # Lets the uncertainty settle.
    means = torch.stack([mean for mean, _ in filtered(problem.start, variance, seen)])

    def surprise(theta, step):
        return ((theta - seen[step]) ** 2 / (2 * noise)).sum()

    # Each weight's rate is its uncertainty after an update, carried through the predict step.
    rates = (1 - decay) * variance * noise / (variance + noise)
    run = (problem.start, surprise, dwindle.SGD, rates.tolist())
    undecayed = train(*run)
    return tuple(
        gap(means, train(*run, **k), undecayed) for k in ({"decay": decay}, {"l2": decay / float(rates.mean())})
    )


def main():
    problem, alpha, decay = Problem(0), 0.1, 0.02
    with_decay, with_l2 = bayesian_filter(problem, decay)
    gaps = {
        "1. SGD: decay against the penalty (λ/2α)·‖θ‖²": proposition_1(problem, alpha, decay),
        "2. Preconditioned: decay against the best L2": proposition_2(problem, alpha, decay, problem.scales),
        "   AdamW against Adam with the best L2 found": proposition_2_for_adam(problem, alpha, decay),
        "3. Preconditioned: decay against (λ/2α)·Σ sᵢθᵢ²": proposition_3(problem, alpha, decay),
        "   against the printed constant, λ/2α²": proposition_3(problem, alpha, decay, as_printed=True),
        "4. A Kalman filter against decay": with_decay,
        "   against L2": with_l2,
    }
    for claim, size in gaps.items():
        print(f"{claim:<50}gap {size:<9.2g}{'the same steps' if size < 1e-9 else 'different'}")


if __name__ == "__main__":
    main()
